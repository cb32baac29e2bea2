"""Brute-force enumeration of CTC alignments."""

from collections import defaultdict
from itertools import groupby, product

import numpy as np
from support import compute_log_softmax


def collapse_alignment(alignment, blank):
    return tuple(int(label) for label, _ in groupby(alignment) if label != blank)


def enumerate_labelings(logits, blank):
    """Return the log-probability of each label sequence, for `logits` of shape (time, classes)."""
    log_p = compute_log_softmax(logits)
    totals = defaultdict(lambda: -np.inf)
    for alignment in product(range(log_p.shape[1]), repeat=len(log_p)):
        labels = collapse_alignment(alignment, blank)
        totals[labels] = np.logaddexp(totals[labels], log_p[range(len(log_p)), alignment].sum())
    return totals
