"""A corpus encoded as ids in a temporary file, so that it is tokenized once and never loaded into memory."""

import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.files import add_path_to_errors
from nnlib.text.corpus import BYTE_ORDER_MARK, Corpus
from nnlib.text.token_counts import ensure_capacity, iter_id_blocks

END = -1  # the id of the document terminator
# `Corpus` removes byte-order marks, so `_END_TOKEN` cannot collide with a token.
_END_TOKEN = BYTE_ORDER_MARK


class EncodedCorpus:
    """The tokens of `corpus`, as int32 ids from 0, with `END` after each document.

    Attributes
    ----------
    counts
        The count of each token, in id order.
    length
        The number of ids, including each `END`.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self.length = 0
        ids = defaultdict(count().__next__, {_END_TOKEN: END})
        counts = np.zeros(0, np.int64)
        try:
            for block in iter_id_blocks(corpus.stream([_END_TOKEN]), corpus.unit, partial(map, ids.__getitem__)):
                counts = ensure_capacity(counts, block)
                np.add.at(counts, block[block != END], 1)
                with add_path_to_errors(f"the temporary directory {tempfile.gettempdir()} (set $TMPDIR to change it)"):
                    self._file.write(block.data)
                    self._file.flush()
                self.length += len(block)
        except BaseException:
            self.close()
            raise
        del ids[_END_TOKEN]
        self.counts = dict(zip(ids, counts.tolist(), strict=False))

    def read_ids(self, start: int, stop: int) -> NDArray[np.int32]:
        """Return the ids in [start, stop), clipped to the bounds of the corpus. This method is thread-safe."""
        start = max(start, 0)
        with self._lock:
            self._file.seek(4 * start)
            return np.frombuffer(self._file.read(4 * (stop - start)), np.int32)

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, the flush in close() would raise again and mask the first error
            self._file.close()
