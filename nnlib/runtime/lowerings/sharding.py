"""Execution of an operation separately on each device's shard of a batch.

XLA propagates the sharding of the batch axis through most graphs, but not through a time-major reshape or a loop over
blocks of rows. In those cases, XLA would replicate the computation on every device.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from nnlib.runtime.tracing import Trace

type BatchAxes = Sequence[int | None]


def shard_over_batch(
    trace: Trace, compute: Callable[..., list[Array]], arrays: list[Array], in_axes: BatchAxes, out_axes: BatchAxes
) -> list[Array]:
    """Return `compute(*arrays)`. `in_axes` and `out_axes` are the batch axes of the arrays and of the results.

    An array whose axis is None is replicated, and a result whose axis is None is summed over the devices.
    """
    mesh = trace.mesh
    batch_sizes = (x.shape[axis] for x, axis in zip(arrays, in_axes, strict=True) if axis is not None)
    if mesh is None or any(size % mesh.size for size in batch_sizes):
        return compute(*arrays)

    def make_partition_spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *mesh.axis_names)

    def compute_shard(*shards: Array) -> tuple:
        results = [x[None] if axis is None else x for x, axis in zip(compute(*shards), out_axes, strict=True)]
        return results, jax.tree.map(lambda x: jnp.asarray(x)[None], trace.get_check_outcomes())

    in_specs = tuple(map(make_partition_spec, in_axes))
    out_specs = ([make_partition_spec(axis or 0) for axis in out_axes], make_partition_spec(0))
    compute_sharded = jax.shard_map(compute_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    outer_checks = trace.replace_checks([])
    trace.mesh = None
    try:
        results, outcomes = compute_sharded(*arrays)
    finally:
        inner_checks = trace.replace_checks(outer_checks)
        trace.mesh = mesh
    trace.add_stacked_checks(inner_checks, outcomes)
    return [x.sum(axis=0) if axis is None else x for x, axis in zip(results, out_axes, strict=True)]
