"""CTC prefix beam search, compiled with Numba.

Each prefix is a node of a trie, so that equal prefixes have equal node indices. Scores are log-probabilities up to a
constant for each time step, which does not affect their order.
"""

import math

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.numba_cache import make_cached_jit

_jit = make_cached_jit(nogil=True)

# The columns of the trie. Node 0 is the empty prefix, and 0 also marks the end of a list of children.
# `_BEAM_INDEX` is the node's most recent index in the beam, which is stale if the node has been pruned.
_PARENT, _LABEL, _FIRST_CHILD, _NEXT_SIBLING, _BEAM_INDEX = range(5)
# The columns of the beam: the scores of a prefix's alignments that end in a blank, in its last label, and in either.
_ENDS_IN_BLANK, _ENDS_IN_LABEL, _TOTAL = range(3)


@_jit
def _add_probabilities(a: float, b: float) -> float:
    """Return log(exp(a) + exp(b))."""
    if a < b:
        a, b = b, a
    return a if b == -math.inf else a + math.log1p(math.exp(b - a))


@_jit
def _insert_candidate(totals: NDArray, codes: NDArray, total: float, code: int) -> None:
    """Insert `total` into the descending array `totals` and `code` into `codes`, if `total` is high enough."""
    if total <= totals[-1]:
        return
    index = len(totals) - 1
    while index > 0 and totals[index - 1] < total:
        totals[index] = totals[index - 1]
        codes[index] = codes[index - 1]
        index -= 1
    totals[index] = total
    codes[index] = code


@_jit
def _get_or_add_child(trie: NDArray, parent: int, label: int, free_node: int) -> int:
    """Return the node that extends `parent` by `label`. If there is none, create it at the index `free_node`."""
    child = trie[parent, _FIRST_CHILD]
    while child:
        if trie[child, _LABEL] == label:
            return child
        child = trie[child, _NEXT_SIBLING]
    trie[free_node, _PARENT] = parent
    trie[free_node, _LABEL] = label
    trie[free_node, _NEXT_SIBLING] = trie[parent, _FIRST_CHILD]
    trie[parent, _FIRST_CHILD] = free_node
    return free_node


@_jit
def _select_candidates(
    scores: NDArray,
    blank: int,
    trie: NDArray,
    nodes: NDArray,
    beam: NDArray,
    retained: NDArray,
    is_merged: NDArray,
    totals: NDArray,
    codes: NDArray,
) -> None:
    """Write the best prefixes after a time step with the logits `scores` to `totals` and `codes`.

    A code is `index * classes + label`, for the prefix `nodes[index]` extended by `label`, or unchanged if `label` is
    `blank`. `retained` receives the scores of the unchanged prefixes. `is_merged` is an all-false work array.
    """
    class_count = len(scores)
    for index in range(len(totals)):
        totals[index] = -math.inf
    for index in range(len(nodes)):
        node = nodes[index]
        label = trie[node, _LABEL]
        ends_in_label = beam[index, _ENDS_IN_LABEL]
        parent = trie[node, _PARENT]
        parent_index = trie[parent, _BEAM_INDEX]
        if node and parent_index < len(nodes) and nodes[parent_index] == parent:
            # The extension of the parent by `label` is this prefix, so it is not a separate candidate.
            is_merged[parent_index, label] = True
            column = _ENDS_IN_BLANK if trie[parent, _LABEL] == label else _TOTAL
            ends_in_label = _add_probabilities(ends_in_label, beam[parent_index, column])
        retained[index, _ENDS_IN_LABEL] = ends_in_label + scores[label]
        retained[index, _ENDS_IN_BLANK] = beam[index, _TOTAL] + scores[blank]
        total = _add_probabilities(retained[index, _ENDS_IN_LABEL], retained[index, _ENDS_IN_BLANK])
        _insert_candidate(totals, codes, total, index * class_count + blank)
    for label in range(class_count):
        for index in range(len(nodes)):
            if label == blank or beam[index, _TOTAL] + scores[label] <= totals[-1]:
                break  # the beam is sorted, so the remaining extensions have no higher score
            if not is_merged[index, label]:
                column = _ENDS_IN_BLANK if trie[nodes[index], _LABEL] == label else _TOTAL
                _insert_candidate(totals, codes, beam[index, column] + scores[label], index * class_count + label)
    for node in nodes:
        is_merged[trie[trie[node, _PARENT], _BEAM_INDEX], trie[node, _LABEL]] = False


@_jit
def _run_search(
    logits: NDArray, blank: int, trie: NDArray, beams: NDArray, indices: NDArray, is_merged: NDArray, totals: NDArray
) -> int:
    """Fill `trie`, and return the node of the best prefix. The other arrays are work arrays, filled with zeros."""
    beam = beams[0]
    retained = beams[1]
    nodes = indices[0]
    next_nodes = indices[1]
    codes = indices[2]
    trie[0, _LABEL] = blank
    beam[0, _ENDS_IN_LABEL] = -math.inf
    node_count = 1
    prefix_count = 1
    for step in range(len(logits)):
        _select_candidates(logits[step], blank, trie, nodes[:prefix_count], beam, retained, is_merged, totals, codes)
        for index in range(len(totals)):
            if totals[index] == -math.inf:
                break
            source = codes[index] // logits.shape[1]
            label = codes[index] % logits.shape[1]
            node = nodes[source]
            if label == blank:
                beam[index, _ENDS_IN_BLANK] = retained[source, _ENDS_IN_BLANK]
                beam[index, _ENDS_IN_LABEL] = retained[source, _ENDS_IN_LABEL]
            else:
                beam[index, _ENDS_IN_BLANK] = -math.inf
                beam[index, _ENDS_IN_LABEL] = totals[index]
                node = _get_or_add_child(trie, node, label, node_count)
                if node == node_count:
                    node_count += 1
            beam[index, _TOTAL] = totals[index]
            trie[node, _BEAM_INDEX] = index
            next_nodes[index] = node
            prefix_count = index + 1
        nodes, next_nodes = next_nodes, nodes
    return nodes[0]


def search_prefixes(logits: NDArray, blank: int, beam_width: int) -> list[int]:
    """Return the best labels for `logits`, a C-contiguous float64 array of shape (time, classes)."""
    step_count, class_count = logits.shape
    trie = np.zeros((step_count * beam_width + 1, 5), np.int64)
    beams = np.zeros((2, beam_width, 3))
    indices = np.zeros((3, beam_width), np.int64)
    is_merged = np.zeros((beam_width, class_count), bool)
    node = _run_search(logits, blank, trie, beams, indices, is_merged, np.zeros(beam_width))
    labels = []
    while node:
        labels.append(trie.item(node, _LABEL))
        node = trie.item(node, _PARENT)
    return labels[::-1]
