"""Run-time checks. ONNX has no assertion, so a false condition makes a `Gather` read an index that is out of range.

That node's name is the error message, which runtimes include in their report.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from nnlib.export.arithmetic import add, cast_value, is_equal, logical_not, logical_or
from nnlib.export.arrays import reduce_axes, to_value
from nnlib.export.graph import GraphBuilder, Scope, Size, Value, emit_node


def split_conjunction(condition: Value) -> list[Value]:
    """Return the conjuncts of `condition`, by splitting nested `And` nodes."""
    return [part for x in condition.get_operands("And") for part in split_conjunction(x)] or [condition]


def add_check(condition: Value, message: str) -> None:
    """Add a run-time check that `condition` is all true. In the root scope, a false constant raises `ValueError`."""
    builder = condition.builder
    if condition.data is not None:
        condition = builder.add_constant(condition.data.all())
    if condition.is_constant(True) or any(condition in scope.checks for scope in builder.scope.iter_ancestors()):
        return
    if condition.is_constant(False) and builder.scope is builder.root:
        raise ValueError(message)
    builder.scope.checks[condition] = message
    for part in split_conjunction(condition):
        if (operands := part.get_operands("Equal")) and operands[0].dtype == "int64" and not condition.ndim:
            _add_size_alias(*operands)


def _add_size_alias(first: Value, second: Value) -> None:
    builder = first.builder
    alias = builder.resolve_size(first)
    target = builder.resolve_size(second)
    # The size with the lower `index` is the representative, because the other size may depend on it.
    if isinstance(alias, int) or (isinstance(target, Value) and alias.index < target.index):
        alias, target = target, alias
    if isinstance(alias, Value) and alias is not target:
        builder.scope.size_aliases[alias] = target


def check_sizes(builder: GraphBuilder, sizes: Sequence[Size], message: str) -> None:
    """Add a run-time check that all `sizes` are equal."""
    for size in sizes[1:]:
        pair = [to_value(builder, builder.resolve_size(each)) for each in (sizes[0], size)]
        add_check(is_equal(*pair), message)


@contextmanager
def discard_checks(builder: GraphBuilder) -> Iterator[None]:
    """Discard the checks that are added in this context. They must be implied by earlier checks."""
    scope = builder.scope
    checks = dict(scope.checks)
    size_aliases = dict(scope.size_aliases)
    yield
    scope.checks = checks
    scope.size_aliases = size_aliases


def close_scope(builder: GraphBuilder, outputs: Sequence[Value], is_exempt: Value | None = None) -> None:
    """Set the outputs of the current scope, with a dependency on its checks, which `is_exempt` disables."""
    scope = builder.scope
    # `table` is not static, because a static `Gather` would be hoisted from its branch into the root scope.
    table = replace(builder.add_constant([0], "float32"), is_static=False)
    zeros = []
    for condition, message in scope.checks.items():
        failures = cast_value(logical_not(logical_or(condition, is_exempt or False)), "int64")
        index = reduce_axes("ReduceSum", failures, range(failures.ndim))
        zero = emit_node("Gather", [table, index], [])
        assert zero.node is not None
        zero.node.name = message
        zeros.append(zero)
    scope.outputs = [_add_zero(output, reduce(add, zeros)) if zeros else output for output in outputs]


def _add_zero(x: Value, zero: Value) -> Value:
    return (logical_or if x.kind == "b" else add)(x, cast_value(zero, x.dtype))


def get_outer_sizes(x: Value, subgraph: Scope) -> list[Size | None]:
    """Return the sizes of `x`, an output of `subgraph`, with None for each size that is local to `subgraph`."""
    return [None if isinstance(size, Value) and size.scope is subgraph else size for size in x.shape]


def add_branches(
    condition: Value, build_then: Callable[[], Sequence[Value]], build_else: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Add an `If` node on `condition`, and return its outputs. Only the checks of the selected branch run."""
    builder = condition.builder
    if condition.data is not None:
        return list(build_then() if condition.data else build_else())
    branches = {"then_branch": Scope(builder.scope), "else_branch": Scope(builder.scope)}
    for branch, build_outputs in zip(branches.values(), (build_then, build_else), strict=True):
        with builder.enter_scope(branch):
            close_scope(builder, build_outputs())
    then_branch, else_branch = branches.values()
    output_types = []
    for x, y in zip(then_branch.outputs, else_branch.outputs, strict=True):
        pairs = zip(get_outer_sizes(x, then_branch), get_outer_sizes(y, else_branch), strict=True)
        output_types.append((x.dtype, [size if size == other_size else None for size, other_size in pairs]))
    return builder.add_node("If", [condition], output_types, branches)
