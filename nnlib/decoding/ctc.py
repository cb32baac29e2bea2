"""Greedy and beam decoding of the outputs of a model that is trained with `costs.ctc_loss`."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.validation import check_from_logits, check_int, to_numeric_array

_SUM_TOLERANCE = 0.015  # tolerates probabilities that are rounded or stored in float16


def _validate_arguments(logits: ArrayLike, mask: ArrayLike | None, blank: int) -> tuple[NDArray, NDArray]:
    """Return `logits` as an array, and `mask` as booleans of shape (batch, time)."""
    scores = to_numeric_array(logits, "logits")
    if scores.ndim != 3 or scores.shape[2] == 0 or scores.dtype.kind == "c":
        raise ValueError(
            f"logits must be real numbers of shape (batch, time, classes), but has shape {scores.shape} and dtype "
            f"{scores.dtype}. For a single sequence, pass logits[None]."
        )
    check_int("blank", blank, minimum=0, maximum=scores.shape[2] - 1)
    is_data = np.ones(scores.shape[:2], bool) if mask is None else to_numeric_array(mask, "mask")
    if is_data.shape not in (scores.shape[:1], scores.shape[:2]):
        raise ValueError(
            f"mask has shape {is_data.shape}, but logits has shape {scores.shape}. If the model changes the number "
            "of time steps, pass the mask from nnlib.layers.mask_after."
        )
    if (is_invalid := (is_data != 0) & (is_data != 1)).any():
        raise ValueError(f"mask must contain only 0 and 1, but contains {is_data[is_invalid][0]}.")
    return scores, np.broadcast_to(is_data[:, None] if is_data.ndim == 1 else is_data, scores.shape[:2]) != 0


def _check_maxima(maxima: NDArray, is_data: NDArray) -> None:
    """Raise unless `maxima`, the highest score of each time step, is finite where `is_data` is true."""
    if (is_invalid := is_data & ~np.isfinite(maxima)).any():
        row, step = np.argwhere(is_invalid)[0]
        raise ValueError(f"The maximum of logits[{row}, {step}] is {maxima[row, step]}, but must be finite.")


def decode_ctc_greedy(logits: ArrayLike, mask: ArrayLike | None = None, blank: int = 0) -> list[list[int]]:
    """Return the labels of the most probable alignment of each sequence.

    The best class is selected at each time step. Then consecutive repeats are merged, and blanks are removed.

    Parameters
    ----------
    logits : array of shape (batch, time, classes)
        Logits or probabilities, such as the result of `predict`.
    mask : array of shape (batch, time) or (batch,), optional
        1 for data and 0 for padding.
    blank : int
        The class id of the blank.

    Returns
    -------
    list of lists of int
        The label ids of each sequence.

    Examples
    --------
    >>> decode_ctc_greedy(np.eye(3)[[[1, 1, 0, 1, 2]]])
    [[1, 1, 2]]
    """
    scores, is_data = _validate_arguments(logits, mask, blank)
    alignments = scores.argmax(axis=2)
    _check_maxima(np.take_along_axis(scores, alignments[:, :, None], axis=2)[:, :, 0], is_data)
    rows, _ = np.nonzero(is_data)
    classes = alignments[is_data]
    is_label = classes != blank
    is_label[1:] &= (classes[1:] != classes[:-1]) | (rows[1:] != rows[:-1])
    labels = classes[is_label].tolist()
    bounds = np.searchsorted(rows[is_label], np.arange(len(scores) + 1)).tolist()
    return [labels[start:end] for start, end in pairwise(bounds)]


def _convert_to_logits(scores: NDArray, is_data: NDArray, from_logits: bool | None) -> NDArray:
    check_from_logits(from_logits)
    if from_logits:
        return scores
    is_in_range = (scores.min(axis=2) >= 0) & (scores.max(axis=2) <= 1 + _SUM_TOLERANCE)
    if from_logits is None:
        if is_data.any() and is_in_range[is_data].all() and (abs(scores[is_data].sum(1) - 1) <= _SUM_TOLERANCE).all():
            raise ValueError(
                "Each time step of logits is non-negative and sums to 1, so the scores could be probabilities. "
                "Pass from_logits=False if they are probabilities, or from_logits=True if they are logits."
            )
        return scores
    if (is_invalid := is_data & ~is_in_range).any():
        row, step = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"With from_logits=False, logits[{row}, {step}] must lie in [0, 1], but is {scores[row, step]}."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(scores, dtype=np.float64)


def decode_ctc_beam(
    logits: ArrayLike,
    mask: ArrayLike | None = None,
    blank: int = 0,
    *,
    beam_width: int = 16,
    from_logits: bool | None = None,
) -> list[list[int]]:
    """Return the most probable labels of each sequence that prefix beam search finds (Hannun et al., 2014).

    The search sums the probabilities of the alignments of each label prefix, and keeps the `beam_width` most probable
    prefixes after each time step. It runs on the CPU.

    Parameters
    ----------
    logits : array of shape (batch, time, classes)
        Logits or probabilities, such as the result of `predict`; see `from_logits`.
    mask : array of shape (batch, time) or (batch,), optional
        1 for data and 0 for padding.
    blank : int
        The class id of the blank.
    beam_width : int
        The number of prefixes to keep.
    from_logits : bool, optional
        True interprets `logits` as logits or log-probabilities, and False as probabilities. By default they are logits,
        but raise `ValueError` if every time step is a probability distribution.

    Returns
    -------
    list of lists of int
        The label ids of each sequence.

    Examples
    --------
    The best alignment is two blanks, with probability 0.36, but the label 1 has the total probability 0.64:

    >>> decode_ctc_beam([[[0.6, 0.4], [0.6, 0.4]]], from_logits=False)
    [[1]]
    """
    from nnlib.decoding.prefix_search import search_prefixes  # importing Numba is slow

    beam_width = check_int("beam_width", beam_width)
    scores, is_data = _validate_arguments(logits, mask, blank)
    scores = _convert_to_logits(scores, is_data, from_logits)
    _check_maxima(scores.max(axis=2), is_data)
    sequences = (np.ascontiguousarray(row[row_mask], np.float64) for row, row_mask in zip(scores, is_data, strict=True))
    return [search_prefixes(sequence, int(blank), beam_width) for sequence in sequences]
