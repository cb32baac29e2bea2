"""The subset of PyTensor's simplifying and stabilizing rewrites that benefits XLA, and the order of all rewrites."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any

from pytensor import config
from pytensor.assumptions.core import AssumptionFeature, FactState
from pytensor.compile.mode import get_mode, optdb
from pytensor.graph import FunctionGraph
from pytensor.scalar import ScalarOp

from nnlib.runtime.rewrites.accumulation import widen_accumulations
from nnlib.runtime.rewrites.boolean_masks import MASKED_SUM_REWRITER
from nnlib.runtime.rewrites.scan import SCAN_REWRITES
from nnlib.runtime.rewrites.stabilization import stabilize_sigmoids
from nnlib.variables import DEVICE_LOCK

_EXCLUDED_REWRITES = (
    "fusion",  # XLA performs fusion
    "ShapeOpt",  # all shapes are static during tracing
    "jax_shape_parameter_as_tuple",
    "jax_size_parameter_as_tuple",
    "jax_blockwise_unbatched_scalar_inputs",
    "jax_random_vars_rewrites",  # each distribution has its own sampler
    # These rewrites align a boolean index with the last axes instead of the first. boolean_masks.py replaces them.
    "jax_boolean_indexing_set_or_inc",
    "jax_boolean_indexing_sum",
    "local_dimshuffle_subtensor",  # incorrectly reads index 0 for a reversed slice of length 1
    "scan_reduce_nsteps",  # miscounts the rows of gradient buffers, so a pushforward is zero
    # scan.py replaces these rewrites.
    "scan_push_out_non_seq",
    "scan_reduce_trace_no_prealloc",
    # These rewrites ignore which triangle of a matrix an operation reads.
    "det_of_matrix_factorized_elsewhere",
    "psd_solve_to_chol_solve",
    "reuse_decomposition_multiple_solves_jax",
    "solve_of_inv_to_matmul",
    # These rewrites remove an indexing operation or a broadcast together with its bounds check.
    "extract_diag_lift_pass",
    "local_adv_idx_to_diagonal",
    "local_adv_idx_to_slice",
    "local_advanced_inc_subtensor_remove_broadcastable_index",
    "local_advanced_read_of_write_constant_indices",
    "local_advanced_subtensor_remove_broadcastable_index",
    "local_incsubtensor_of_zeros",
    "local_read_of_write_same_indices",
    "local_subtensor_merge_integer",
    "local_subtensor_of_alloc",
    "local_subtensor_of_expand_dims",
    "local_useless_alloc",
    "inline_ofg_expansion",  # inlining would discard the messages of assertions
    "compile_inner_graph",  # see `get_inner_graph`
    "lazy_ifelse",
    "local_uint_constant_indices",
    # These rewrites duplicate XLA's passes or match no neural network graph, and dominate a transformer's rewrite time.
    "local_greedy_distributor",
    "local_alloc_dimshuffle",
    "local_alloc_unary",
    "local_careduce_of_alloc",
    "local_dimshuffle_alloc",
    "local_elemwise_alloc",
    "local_join_of_alloc",
    "local_second_to_alloc",
    "local_shape_to_shape_i",
    "dot_diag_to_elemwise",
    "orthogonal_dot_transpose_to_eye",
    "selection_dot_to_indexing",
    "useless_symmetric_transpose",
)


class _NoAssumptions(AssumptionFeature):
    """Disables the rewrites that depend on a matrix being symmetric, triangular or diagonal.

    PyTensor infers such a property from a single use of the matrix, such as `solve(a, b, assume_a="sym")`, which reads
    only one triangle of `a`, and then assumes the property for all other uses.
    """

    def get(self, var: Any, key: Any) -> Any:
        return FactState.UNKNOWN


@cache
def _get_rewriter() -> Any:
    return optdb.query(get_mode("JAX")._optimizer.excluding(*_EXCLUDED_REWRITES).register(*SCAN_REWRITES))


@contextmanager
def _disable_stack_traces() -> Iterator[None]:
    """Disable PyTensor's stack trace for each new variable, as `pytensor.function` does.

    `config.traceback__limit` is global. `DEVICE_LOCK` serializes nnlib's changes. If the limit is already 0, it is not
    modified, because the thread that set it restores it.
    """
    with DEVICE_LOCK, config.change_flags(traceback__limit=0) if config.traceback__limit else nullcontext():
        yield


@_disable_stack_traces()
def rewrite_graph(graph: FunctionGraph, is_inner: bool = False) -> FunctionGraph:
    """Rewrite and return `graph`, which may be mutated. If `is_inner`, the output dtypes are preserved."""
    graph = widen_accumulations(graph, keep_output_dtypes=is_inner)
    graph.attach_feature(_NoAssumptions())
    stabilize_sigmoids(graph)
    _get_rewriter().rewrite(graph)
    MASKED_SUM_REWRITER.rewrite(graph)
    return graph


@lru_cache(maxsize=256)
def get_inner_graph(op: Any, as_written: bool) -> FunctionGraph:
    """Return a rewritten copy of the inner graph of a loop or composite `op`."""
    graph = op.fgraph.unfreeze()
    return graph if as_written or isinstance(op, ScalarOp) else rewrite_graph(graph, is_inner=True)
