"""Attention outputs and gradients for each combination of masks."""

import numpy as np
import pytensor.tensor as T
from support import draw_normal

import nnlib
from nnlib.ops.attention import compute_attention


def compute_attention_results(causal, masks, shape=(3, 2, 9, 12), key_count=7, scales=(1, 1, 1, 1), **settings):
    """Return the attention output and the gradients of Q, K and V.

    The four `scales` multiply Q, K, V and the output gradient.
    """
    batch_size, head_count, query_count, head_size = shape
    key_shape = (batch_size, head_count, key_count, head_size)
    query_mask = draw_normal(batch_size, query_count, seed=4) > -0.5 if "query" in masks else None
    key_mask = draw_normal(batch_size, key_count, seed=5) > -0.5 if "key" in masks else None
    if key_mask is not None:
        key_mask[0] = False
    values = (
        draw_normal(*shape) * head_size**-0.5,
        draw_normal(*key_shape, seed=1),
        draw_normal(*key_shape, seed=2),
        draw_normal(*shape, seed=3),
    )
    Q, K, V, d_output = inputs = [T.ftensor4() for _ in values]
    output = compute_attention(Q, K, V, *(None if x is None else T.constant(x) for x in (query_mask, key_mask)), causal)
    grads = T.grad(None, [Q, K, V], known_grads={output: d_output})
    function = nnlib.function(inputs, [output, *grads], **settings)
    return function(*(value * np.float32(scale) for value, scale in zip(values, scales, strict=True)))
