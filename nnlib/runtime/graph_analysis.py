"""Analysing the arguments of `nnlib.function`: the variables that a step reads, computes and updates."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as T
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from nnlib._utils.types import TensorLike
from nnlib.metadata import get_metadata
from nnlib.ops.graph_utils import find_value_sources, make_graph_key, promote_dtype, substitute_variables
from nnlib.ops.inferred_logits import check_inferred_logits
from nnlib.ops.modes import TRAINING
from nnlib.ops.random import CallSiteId
from nnlib.ops.recurrence.loop import Recurrence
from nnlib.ops.sparse_gradients import get_scatter_node
from nnlib.ops.state_updates import collect_state_updates
from nnlib.random import NOISE_STREAM
from nnlib.runtime.inputs import HostSlice, find_host_slices
from nnlib.runtime.modes import infer_training, is_in_layer, may_be_trained
from nnlib.runtime.precision import Origin, Plan, Scope, insert_markers, plan_precision
from nnlib.runtime.rewrites.logits import rewrite_probability_losses
from nnlib.runtime.rewrites.loop_random import split_sites_by_iteration
from nnlib.variables import Storage, get_trainable_flag


class UpdateSpec(NamedTuple):
    """The update of one variable, as indices into `FunctionSpec.results`."""

    value_index: int
    ids_index: int | None  # the row ids of a sparse update; None for a dense update
    is_increment: bool  # whether a sparse update adds to its rows instead of setting them
    finite_check_index: int | None  # the index of the value that must be finite for the step to be applied


def is_device_variable(variable: SharedVariable) -> bool:
    return isinstance(variable.container.storage, Storage)


def _convert_replacement(variable: Variable, value: TensorLike) -> Variable:
    """Convert `value` to the type of `variable`."""
    if isinstance(variable.type, RandomType):
        return variable.type.filter_variable(value)
    value = T.as_tensor_variable(value)
    if value.ndim != variable.ndim or not np.can_cast(value.dtype, variable.dtype, "same_kind"):
        raise TypeError(f"{variable} is of type {variable.type}, and cannot take a value of type {value.type}.")
    return variable.type.filter_variable(promote_dtype(value, variable.dtype))


def _add_default_updates(outputs: Sequence[Variable], updates: dict[Variable, TensorLike], training: bool) -> dict:
    """Return `updates` plus each referenced variable's `default_update`. Skip layer variables unless `training`."""
    while missing := {
        variable: variable.default_update
        for variable in ancestors([*outputs, *updates.values()])
        if variable not in updates
        if getattr(variable, "default_update", None) is not None and (training or not is_in_layer(variable))
    }:
        updates = updates | missing
    return updates


class FunctionSpec:
    """A function's graph, with its leaves classified by how the runtime supplies their values.

    Attributes
    ----------
    updated_variables, read_only_variables
        Shared tensors. The first `donated_count` updated variables are stored on the device.
    slices, generators, inputs
        Slices that the host computes, NumPy generators that supply a key for each step, and the caller's arguments.
    results
        The `output_count` outputs, followed by the values, row ids and finiteness check operands of the updates.
    update_specs
        The `UpdateSpec` of each updated variable, which contains indices into `results`.
    constants
        The replacements of the training flag and of each `CallSiteId`.
    origins
        The `Origin` of each of the `leaves`, or None if no float64 value is computed in float32.
    """

    def __init__(
        self,
        inputs: list[Variable],
        outputs: list[Variable],
        updates: dict[Variable, TensorLike],
        givens: dict[Variable, TensorLike],
        training: bool | None,
        precision: str | None,
    ) -> None:
        self.inputs = inputs
        self.output_count = len(outputs)
        self.results = list(outputs)
        updates = self._validate_updates(updates)
        givens = {variable: _convert_replacement(variable, value) for variable, value in givens.items()}
        trained_variables = [variable for variable, value in updates.items() if may_be_trained(variable, value)]
        roots = [*outputs, *updates.values()]
        check_inferred_logits(roots, givens)
        if givens:
            roots = rewrite_probability_losses(substitute_variables(roots, givens))
        if training is None:
            next_values = dict(zip(updates, roots[len(outputs) :], strict=True))
            training = infer_training(roots[: len(outputs)], next_values, givens)
        self.training = training
        statistics = collect_state_updates(roots) if self.training else {}
        updates = self._validate_updates(_add_default_updates(outputs, statistics | updates, self.training))
        advances_noise = self.training and NOISE_STREAM not in givens
        if advances_noise and NOISE_STREAM in ancestors([*outputs, *updates.values(), *givens.values()]):
            updates[NOISE_STREAM] = NOISE_STREAM + np.array([0, 0, 1], np.uint64)

        self.updated_variables = sorted(updates, key=lambda variable: not is_device_variable(variable))
        self.donated_count = sum(map(is_device_variable, self.updated_variables))
        self.update_specs = tuple(self._add_update(variable, updates[variable]) for variable in self.updated_variables)
        if givens:  # `statistics` was collected after the substitution, and must not be substituted twice
            self.results = substitute_variables(
                self.results, givens | {update: update for update in statistics.values()}
            )
        self.results = rewrite_probability_losses(self.results, inputs)
        self._reject_batch_norm_in_loops()
        if self.training:
            sites = (leaf for leaf in ancestors(self.results) if isinstance(leaf, CallSiteId))
            if loop_depths := {site: site.loop_depth for site in sites if site.loop_depth}:
                self.results = split_sites_by_iteration(self.results, loop_depths)
        self.slices: list[HostSlice] = find_host_slices(self.results, inputs, self.updated_variables)
        self._classify_leaves()

        shared = [leaf for leaf in self.leaves if isinstance(leaf, SharedVariable) and leaf not in self.generators]
        has_float64_weight = any(
            w.dtype == "float64" and (w.ndim or w in trained_variables or get_trainable_flag(w)) for w in shared
        )
        self.origins: dict[Variable, Origin] | None = None
        if precision != "float64" and not has_float64_weight and any(w.dtype == "float32" for w in shared):
            self._mark_precision()

    @property
    def leaves(self) -> list[Variable]:
        """The input variables of the compiled program, in argument order."""
        return [
            *self.updated_variables,
            *self.read_only_variables,
            *(host_slice.variable for host_slice in self.slices),
            *self.generators,
            *self.inputs,
        ]

    def make_cache_key(self) -> Hashable:
        """Return a cache key that is equal for functions that can share compiled programs."""
        leaves: dict[Variable, Hashable] = {variable: index for index, variable in enumerate(self.leaves)}
        leaves |= {variable: constant.signature() for variable, constant in self.constants.items()}
        types = tuple(variable.type for variable in self.leaves)
        is_on_device = tuple(map(is_device_variable, [*self.updated_variables, *self.read_only_variables]))
        return (
            make_graph_key(self.results, leaves),
            types,
            is_on_device,
            len(self.inputs),
            self.update_specs,
            self.output_count,
            None if self.origins is None else tuple(self.origins.values()),
        )

    def get_input_dtype(self, leaf: Variable) -> str:
        """Return the dtype of the program argument for the input or slice `leaf`."""
        return "float32" if self.origins and self.origins[leaf] == Origin.WEIGHT else leaf.dtype

    def plan_precision(self, graph: FunctionGraph) -> Plan:
        """Return the precision `Plan` of `graph`, the rewritten graph from `leaves` to `results`."""
        if self.origins is None:
            return Plan(Scope("float64"))
        origins = dict(zip(graph.inputs, self.origins.values(), strict=True))
        return plan_precision(graph.outputs, origins, is_rewritten=True)

    def _get_origin(self, leaf: Variable) -> Origin:
        dtype = getattr(leaf.type, "dtype", "")
        if not dtype.startswith(("float", "complex")):
            return Origin.BOOLEAN if dtype == "bool" else Origin.INTEGER
        if isinstance(leaf, SharedVariable) and dtype == "float32":
            return Origin.WEIGHT
        if isinstance(leaf, SharedVariable) and dtype == "float64":
            return Origin.FLOAT64 if leaf in self.updated_variables else Origin.SCALAR
        return Origin.DATA

    def _mark_precision(self) -> None:
        self.origins = {leaf: self._get_origin(leaf) for leaf in self.leaves}
        plan = plan_precision(self.results, self.origins, is_rewritten=False)
        self.results = insert_markers(self.results, plan)
        for leaf, origin in self.origins.items():
            if origin == Origin.DATA and plan.scope.get_dtype(leaf) != leaf.dtype:
                self.origins[leaf] = Origin.WEIGHT  # the host casts `leaf` to float32

    @staticmethod
    def _validate_updates(updates: dict[Variable, TensorLike]) -> dict[SharedVariable, Variable]:
        for variable in updates:
            if not isinstance(variable, SharedVariable):
                raise TypeError(f"The keys of updates must be shared variables, but one is {variable}.")
        # Random generators advance at every step, so their entries in `updates` are ignored.
        return {
            key: _convert_replacement(key, value)
            for key, value in updates.items()
            if not isinstance(key.type, RandomType)
        }

    def _add_update(self, variable: SharedVariable, value: Variable) -> UpdateSpec:
        """Append the new value, row ids and finiteness check operand of `variable` to `results`; return the indices."""

        def append_result(result: Variable) -> int:
            self.results.append(result)
            return len(self.results) - 1

        # An update rule can set `finite_check` to a cheaper value. The metadata is ignored if a clone inherited it.
        owner, finite_check = get_metadata(value).finite_check
        has_finite_check = owner is value
        ids_index = None
        is_increment = False
        if (node := get_scatter_node(value)) and node.inputs[0] is variable:
            value = node.inputs[1]
            ids_index = append_result(node.inputs[2])
            is_increment = not node.op.set_instead_of_inc
        value_index = append_result(value)
        if has_finite_check:
            return UpdateSpec(value_index, ids_index, is_increment, append_result(finite_check))
        # A constant update, such as a reset to infinity, is not checked.
        needs_check = variable.dtype.startswith("float") and find_value_sources([value])
        return UpdateSpec(value_index, ids_index, is_increment, value_index if needs_check else None)

    def _reject_batch_norm_in_loops(self) -> None:
        loop_inputs = {
            x for node in toposort(self.results) if isinstance(node.op, Scan | Recurrence) for x in node.inputs
        }
        if self.training and any(get_metadata(x).is_tracked for x in loop_inputs):
            raise ValueError("BatchNorm inside scan or a cell cannot keep its running statistics. Use LayerNorm there.")

    def _classify_leaves(self) -> None:
        slice_variables = [host_slice.variable for host_slice in self.slices]
        leaves = [variable for variable in ancestors(self.results, blockers=slice_variables) if variable.owner is None]
        sites = sorted(
            (leaf for leaf in leaves if isinstance(leaf, CallSiteId)), key=lambda site: int(site.get_value())
        )
        self.constants = {site: T.constant(np.uint64(rank)) for rank, site in enumerate(sites)}
        self.constants[TRAINING] = T.constant(np.array(self.training))
        if not self.training:
            self.constants[NOISE_STREAM] = T.constant(np.zeros(3, np.uint64))

        classified = {*self.updated_variables, *self.inputs, *self.constants}
        others = [leaf for leaf in leaves if leaf not in classified and not isinstance(leaf, Constant)]
        if missing := [leaf for leaf in others if not isinstance(leaf, SharedVariable)]:
            raise ValueError(f"The graph needs {missing}, but the function's inputs are {self.inputs}.")
        self.generators = [leaf for leaf in others if isinstance(leaf.type, RandomType)]
        self.read_only_variables = [leaf for leaf in others if not isinstance(leaf.type, RandomType)]
