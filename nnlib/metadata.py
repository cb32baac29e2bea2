"""The typed record of the metadata that nnlib attaches to graph variables."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pytensor.graph import Variable
from pytensor.tensor import TensorVariable as Tensor


class Head(NamedTuple):
    """The output, logits and mask of a `Logistic` or `CRF` layer, from which a model's default cost is built."""

    output: Tensor
    logits: Tensor
    mask: Tensor | None
    custom_cost: Callable[..., Tensor] | None  # a cost that replaces the cross-entropy, bound to the layer's input


class Metadata:
    """The readable and assignable metadata fields of one variable, as returned by `get_metadata`.

    The fields are stored in `variable.tag`, so PyTensor copies and pickles them with the variable. A clone shares the
    values of its original: replace a value, never mutate it. Each default is a class attribute, and is immutable.
    """

    # Shared variables
    trainable: bool | None = None  # None if no layer or optimizer has set the flag
    frozen: bool = False  # whether `Layer.freeze` cleared `trainable`
    frozen_row: int | None = None  # the index of a row that optimizers do not update
    in_layer: bool = False  # whether a layer has registered the variable
    path: str | None = None  # the variable name that a layer generated
    is_tracked: bool = False  # whether the variable is a running statistic
    layer_params: tuple[Tensor, ...] = ()  # for a running statistic, the parameters of its layer

    # Gradients and updates. Item 0 of each pair is the owner variable, to distinguish the original from clones.
    sparse_gradient: tuple[Tensor | None, Any] = (None, None)  # the gradient's sparse form
    # An upper bound on the gradient's squared norm.
    squared_norm_bound: tuple[Tensor | None, Tensor | None] = (None, None)
    # A value that is finite if the update is finite.
    finite_check: tuple[Tensor | None, Tensor | None] = (None, None)
    embedding_matrix: Tensor | None = None  # for a gradient accumulator, its embedding matrix

    # Layer outputs
    head: Head | None = None
    is_affine_output: bool = False  # whether the variable is the output of a built-in layer's learned affine map
    has_features: bool = False  # whether the last axis indexes features, not positions
    is_bidirectional: bool = False  # whether the second half of the features comes from a backward recurrence
    is_non_causal: bool = False  # whether a time step depends on later time steps
    # Maps each input mask of the layer to its output mask.
    output_masks: Mapping[Tensor, Tensor | None] = MappingProxyType({})
    layer_input: Tensor | None = None  # the layer's input, if the layer was called without a mask

    # Losses
    is_sequence_loss: bool = False  # whether the variable has one loss for each sequence, to be averaged
    has_unaligned_labels: bool = False  # for such losses, whether the labels do not correspond to time steps

    # Metrics over an entire data set
    is_metric_records: bool = False  # whether the last axis contains each position's weight and values
    id_bound: Tensor | None = None  # for records of class ids, any scalar that is greater than every id

    # Masks
    source_masks: frozenset[Tensor] = frozenset()  # the masks from which layers derived this mask


def get_metadata(variable: Variable) -> Metadata:
    """Return a view of the metadata of `variable`. Assigning to a field changes the variable's metadata."""
    metadata = Metadata()
    metadata.__dict__ = vars(variable.tag)
    return metadata
