"""Decoders that convert a model's outputs to label sequences."""

from nnlib.decoding.ctc import decode_ctc_beam, decode_ctc_greedy

__all__ = ["decode_ctc_beam", "decode_ctc_greedy"]
