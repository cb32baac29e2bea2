"""Minibatch indices and skip-gram pairs."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.validation import check_int, to_numeric_array
from nnlib.random import NumpyRNG

__all__ = ["generate_batch", "get_minibatches_idx", "row_order"]

_CANDIDATES_PER_CHUNK = 2**18


def row_order(n: int, shuffle: bool = False) -> NDArray[np.int64]:
    """Return the order of the rows in one epoch.

    Parameters
    ----------
    n : int
        The number of rows.
    shuffle : bool
        Whether to permute the rows, with `nnlib.NumpyRNG`.

    Returns
    -------
    int64 array of shape (n,)
        A permutation of the row indices.

    Examples
    --------
    >>> row_order(3)
    array([0, 1, 2])
    """
    n = check_int("The number of rows", n)
    return NumpyRNG.get_rng().permutation(n) if shuffle else np.arange(n)


def get_minibatches_idx(n: int, minibatch_size: int, shuffle: bool = False) -> list[tuple[int, NDArray[np.int64]]]:
    """Split the row indices of a data set into minibatches.

    Parameters
    ----------
    n : int
        The number of rows.
    minibatch_size : int
        The number of rows in each minibatch. The last minibatch may have fewer rows.
    shuffle : bool
        Whether to permute the rows, with `nnlib.NumpyRNG`.

    Returns
    -------
    list of (int, int64 array)
        The index of each minibatch, and the indices of its rows.

    Examples
    --------
    >>> get_minibatches_idx(5, 2)
    [(0, array([0, 1])), (1, array([2, 3])), (2, array([4]))]
    """
    size = check_int("minibatch_size", minibatch_size)
    order = row_order(n, shuffle)
    return list(enumerate(order[start : start + size] for start in range(0, n, size)))


def generate_batch(
    ids: ArrayLike | Sequence[ArrayLike], batch_size: int, num_skips: int, skip_window: int
) -> Iterator[tuple[NDArray, NDArray]]:
    """Generate minibatches of skip-gram pairs, using each position of `ids` once as the centre token.

    Parameters
    ----------
    ids : integer array of shape (length,), or a list of them
        The token ids of one document, or of several. A window never crosses a document boundary.
    batch_size : int
        The number of pairs in a minibatch, a multiple of `num_skips`. The last minibatch may have fewer.
    num_skips : int
        The number of context positions sampled without replacement for each centre. Near a boundary there may be fewer.
    skip_window : int
        The maximum distance between a centre and its context position.

    Returns
    -------
    iterator of (array, array)
        The centre ids and the context ids of each minibatch, both of shape (batch_size,).

    Examples
    --------
    >>> [(centres.tolist(), contexts.tolist()) for centres, contexts in generate_batch([5, 6, 7], 4, 2, 1)]
    [([5, 6, 6, 7], [6, 5, 7, 6])]
    """
    size = check_int("batch_size", batch_size)
    skip_count = check_int("num_skips", num_skips)
    window_size = check_int("skip_window", skip_window)
    if skip_count > 2 * window_size:
        raise ValueError(
            f"num_skips is {skip_count}, but a skip_window of {window_size} has only {2 * window_size} positions."
        )
    if size % skip_count:
        raise ValueError(f"batch_size ({size}) must be a multiple of num_skips ({skip_count}).")
    ids = list(ids) if isinstance(ids, Iterator) else ids
    are_documents = isinstance(ids, list | tuple) and len(ids) and np.ndim(ids[0])
    documents = [to_numeric_array(document, "ids") for document in (ids if are_documents else [ids])]  # type: ignore[union-attr]
    documents = [document for document in documents if document.size]
    if any(d.ndim != 1 or d.dtype.kind not in "iu" for d in documents) or max(map(len, documents), default=0) < 2:
        raise ValueError("ids must be a vector of two or more integers, or a list of such vectors.")
    all_ids = documents[0] if len(documents) == 1 else np.concatenate(documents)
    return _generate_pairs(all_ids, np.cumsum([0, *map(len, documents)]), size, skip_count, window_size)


def _generate_pairs(
    ids: NDArray, boundaries: NDArray, size: int, skip_count: int, window_size: int
) -> Iterator[tuple[NDArray, NDArray]]:
    offsets = np.delete(np.arange(-window_size, window_size + 1), window_size)
    pending_pairs = np.zeros((2, 0), ids.dtype)
    chunk_length = max(_CANDIDATES_PER_CHUNK // len(offsets), 1)
    for start in range(0, len(ids), chunk_length):
        centres = np.arange(start, min(start + chunk_length, len(ids)))[:, None]
        document = np.searchsorted(boundaries, centres, side="right")
        candidates = centres + offsets
        pair_mask = (boundaries[document - 1] <= candidates) & (candidates < boundaries[document])
        # Sample `skip_count` offsets by random sort keys. Positions inside the document have smaller keys.
        if skip_count < len(offsets):
            keys = NumpyRNG.get_rng().random_sample(pair_mask.shape) - pair_mask
            pair_mask &= keys.argsort(axis=1).argsort(axis=1) < skip_count
        pairs = [ids[np.broadcast_to(centres, pair_mask.shape)[pair_mask]], ids[candidates[pair_mask]]]
        pending_pairs = np.hstack([pending_pairs, pairs])
        while pending_pairs.shape[1] >= size:
            yield pending_pairs[0, :size], pending_pairs[1, :size]
            pending_pairs = pending_pairs[:, size:]
    if pending_pairs.size:
        yield pending_pairs[0], pending_pairs[1]
