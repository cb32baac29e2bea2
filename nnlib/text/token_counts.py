"""Vectorized token counting and id lookup.

A long string is converted to an array with one integer code per token: the code point of a character, or the index of a
word in a `WordHashTable`. Only the unique codes are converted back to strings.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain, groupby, repeat
from operator import iadd, itemgetter

import numpy as np
from numpy.typing import NDArray

from nnlib.text.corpus import TextChunk

# For a chunk with fewer characters, a dict is faster than a lookup array.
_MIN_VECTORIZED_LENGTH = 2**13
# For a corpus with fewer characters, the Numba import time exceeds the time saved.
_MIN_HASH_TABLE_LENGTH = 2**23
_CHUNKS_PER_BATCH = 256
_UNASSIGNED_ID = np.iinfo(np.int32).max


def _iter_tokens(chunk: TextChunk, unit: str) -> Iterable[str]:
    """Return the tokens of `chunk`. Lines are split lazily, so that their words remain in the CPU cache."""
    if unit == "char" or not isinstance(chunk, str):
        return chunk
    *complete_lines, last_line = chunk.split("\n")
    lines = map(iadd, map(str.split, complete_lines), repeat(["\n"]))
    return chain.from_iterable(chain(lines, [last_line.split()]))


def _batch_chunks(chunks: Iterable[TextChunk], unit: str) -> Iterator[str | Iterable[str]]:
    """Yield the strings that are long enough to vectorize, and token iterators for the other chunks."""
    remaining_length = _MIN_HASH_TABLE_LENGTH if unit == "word" else 0
    for is_long, group in groupby(
        chunks, lambda chunk: isinstance(chunk, str) and len(chunk) >= _MIN_VECTORIZED_LENGTH
    ):
        unread = iter(group)
        buffered = []
        # Buffer chunks until their total length reaches `_MIN_HASH_TABLE_LENGTH`.
        while is_long and remaining_length > 0 and (text := next(unread, None)):
            buffered.append(text)
            remaining_length -= len(text)
        group_chunks = chain(buffered, unread)
        if is_long and remaining_length <= 0:
            yield from group_chunks
        for batch in batched(group_chunks, _CHUNKS_PER_BATCH):
            yield chain.from_iterable(map(_iter_tokens, batch, repeat(unit)))


def _iter_code_blocks(
    chunks: Iterable[TextChunk], unit: str
) -> Iterator[tuple[Callable[[int], str], NDArray | Iterable[str]]]:
    """Yield `(get_token, block)`, where `block` contains codes or tokens. A full hash table is replaced."""
    table = None
    for block in _batch_chunks(chunks, unit):
        if isinstance(block, str):
            block = np.frombuffer(block.encode("utf-32-le", "surrogatepass"), "<u4")
            if unit == "word":
                from nnlib.text.word_hash_table import WordHashTable

                table = table if table and table.has_capacity(len(block)) else WordHashTable(len(block))
                block = table.encode_words(block)
        yield table.words.__getitem__ if table else chr, block


def ensure_capacity(table: NDArray, indices: NDArray, fill_value: int = 0) -> NDArray:
    """Return `table`, extended with `fill_value` if any of `indices` is out of bounds."""
    required_length = int(indices.max(initial=0)) + 1
    return (
        table if required_length <= len(table) else np.append(table, np.full(required_length, fill_value, table.dtype))
    )


def count_tokens(chunks: Iterable[TextChunk], unit: str) -> Counter[str]:
    """Return the count of each token in `chunks`, which come from `Corpus.stream`."""
    counts = Counter[str]()
    for get_token, blocks in groupby(_iter_code_blocks(chunks, unit), itemgetter(0)):
        counts_by_code = np.zeros(0, np.int64)
        for _, block in blocks:
            if isinstance(block, np.ndarray):
                counts_by_code = ensure_capacity(counts_by_code, block)
                np.add.at(counts_by_code, block, 1)
            else:
                counts.update(block)
        codes = np.flatnonzero(counts_by_code)
        decoded_counts = Counter(dict(zip(map(get_token, codes.tolist()), counts_by_code[codes].tolist(), strict=True)))
        smaller_counts, counts = sorted([counts, decoded_counts], key=len)
        counts.update(smaller_counts)
    return counts


def iter_id_blocks(
    chunks: Iterable[TextChunk], unit: str, get_ids: Callable[[Iterable[str]], Iterable[int]]
) -> Iterator[NDArray[np.int32]]:
    """Yield arrays of token ids. `get_ids` receives the tokens in corpus order, but duplicates may be omitted."""
    for get_token, blocks in groupby(_iter_code_blocks(chunks, unit), itemgetter(0)):
        ids_by_code = np.zeros(0, np.int32)
        for _, block in blocks:
            if not isinstance(block, np.ndarray):
                yield np.fromiter(get_ids(block), np.int32)
                continue
            ids_by_code = ensure_capacity(ids_by_code, block, _UNASSIGNED_ID)
            ids = ids_by_code.take(block)
            if len(unassigned_codes := block[ids == _UNASSIGNED_ID]):
                indices = np.arange(len(unassigned_codes), dtype=np.int32)
                # Find the first index of each code. np.minimum.at is several times faster than np.unique.
                np.minimum.at(ids_by_code, unassigned_codes, indices)
                new_codes = unassigned_codes[ids_by_code.take(unassigned_codes) == indices]
                ids_by_code[new_codes] = np.fromiter(get_ids(map(get_token, new_codes.tolist())), np.int32)
                ids = ids_by_code.take(block)
            yield ids
