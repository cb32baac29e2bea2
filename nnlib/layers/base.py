"""The base class of layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from textwrap import indent
from typing import Any, Self

import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from nnlib._utils.nest import is_nested, map_structure
from nnlib._utils.types import Shape, TensorLike
from nnlib.costs import softmax_cross_entropy
from nnlib.initializers import Initializer
from nnlib.layers.parameters import ParameterContainer, iter_members, iter_variables, mark_trainable
from nnlib.metadata import Head, get_metadata
from nnlib.ops.assertions import assert_shape, escape_braces
from nnlib.ops.mask_propagation import mask_after, set_layer_input, set_output_mask
from nnlib.variables import floatX, shared

type Weight = Initializer | ArrayLike | TensorVariable

#: Maps `id(layer)` to the layer's first output while `summary` builds its graph. Otherwise None.
OUTPUTS: ContextVar[dict[int, Any] | None] = ContextVar("outputs", default=None)


class Layer(ParameterContainer, ABC):
    """The base class of all layers. A subclass creates its weights and implements `apply`.

    Assigning a shared variable, a layer, or a list or dict of them to an attribute registers it.

    Attributes
    ----------
    params : list of shared variables
        The trainable variables of this layer and its sublayers, without duplicates, in order of assignment. An
        unnamed variable is named after its path, such as `layers.0.W`.
    usual_metrics : sequence or None
        The default metrics that `fit` and `evaluate` report with the loss. None selects accuracy for a classifier.
    mixes_steps : bool
        Whether an output depends on other time steps or on its position. Such a layer requires a state to process a
        sequence in chunks.
    fitted_columns : dict or None
        The column names of the data frames passed to `fit`, under "X", "Y" or "mask". None before the first `fit`.

    Examples
    --------
    >>> class Scale(Layer):
    ...     def __init__(self, n):
    ...         self.gain = nnlib.initializers.Constant(1.0)(n)
    ...     def apply(self, x, mask=None):
    ...         return x * self.gain
    >>> Scale(3).params
    [gain]
    """

    __slots__ = ("__dict__", "__weakref__", "_arguments", "fitted_columns")
    _arguments: tuple[tuple, dict[str, Any]] | None
    fitted_columns: dict[str, list[Any]] | None
    usual_metrics: Sequence[Any] | None = None
    mixes_steps = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        # `load` calls a user-defined constructor with these arguments if some attributes are not serializable.
        object.__setattr__(layer, "_arguments", None if is_builtin(cls.__init__) else (args, kwargs))
        object.__setattr__(layer, "fitted_columns", None)
        return layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "params":
            value = mark_trainable(value)
        has_variables = any(iter_members(value, name, set()))
        super().__setattr__(name, value)
        if has_variables:
            for path, variable in self.variables().items():
                metadata = get_metadata(variable)
                metadata.in_layer = True
                if variable.name in (None, metadata.path):
                    variable.name = metadata.path = path

    @abstractmethod
    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        """Build the output graph. Subclasses implement this method; callers use `layer(x, mask)`.

        Parameters
        ----------
        x : tensor of shape (batch, ...)
            The input.
        mask : tensor of shape (batch,) or (batch, time), optional
            1 at positions with data and 0 at padding.

        Returns
        -------
        tensor
            The output.
        """

    def __call__(self, x: Any, mask: Any = None) -> Any:
        """Convert the arguments to graph variables, and return `apply(x, mask)`.

        Parameters
        ----------
        x : tensor or array of shape (batch, ...), or a tuple or dict of them
            The input.
        mask : tensor or array of shape (batch,) or (batch, time), or a tuple or dict of them, optional
            1 at positions with data and 0 at padding.

        Returns
        -------
        tensor, or a tuple or dict of tensors
            The result of `apply`.
        """
        x = map_structure(x, T.as_tensor_variable)
        if mask is None:
            output = set_layer_input(self.apply(x), x)
        else:
            mask = map_structure(mask, T.as_tensor_variable)
            output = self.apply(x, mask)
            # A built-in `apply` records every mask change, so an output with no recorded mask inherits the input mask.
            if not is_nested(x) and output is not x and is_builtin(self.apply):
                set_output_mask(output, mask, mask_after(x, output, mask))
        if (outputs := OUTPUTS.get()) is not None:
            outputs.setdefault(id(self), output)
        return output

    def cost(self, x: Any, label: TensorLike, mask: Any = None, min_probability: float | None = None) -> TensorVariable:
        """Return the mean cross-entropy of a model that ends in `Logistic`, or the cost of its final `CRF`.

        Parameters
        ----------
        x : tensor of shape (batch, ...)
            The input.
        label : tensor of shape (batch, ...)
            The target classes, as for `costs.softmax_cross_entropy`.
        mask : tensor of shape (batch,) or (batch, time), optional
            1 at positions with data and 0 at padding.
        min_probability : float, optional
            A lower bound on the predicted probabilities, as for `costs.softmax_cross_entropy`.

        Returns
        -------
        scalar tensor
            The mean loss over the unmasked positions.
        """
        head = get_head(self(x, mask))
        if head is None:
            raise TypeError(
                f"{type(self).__name__} does not end in Logistic, so it has no default cost. "
                "Pass a loss function, such as loss=nnlib.costs.squared_error."
            )
        return build_head_cost(head, label, min_probability)

    def variables(self) -> dict[str, SharedVariable]:
        """Return all registered variables, trainable or not, without duplicates.

        Returns
        -------
        dict of str to shared variable
            The variables, keyed by attribute path.
        """
        return dict(iter_variables(self, "", {id(self)}))

    def children(self) -> dict[str, "Layer"]:
        """Return the direct sublayers.

        Returns
        -------
        dict of str to Layer
            The sublayers, keyed by attribute path.
        """
        members = iter_members(vars(self), "", {id(self)})
        return {path: member for path, member in members if isinstance(member, Layer)}

    def freeze(self) -> Self:
        """Exclude this layer's parameters from `params` and from training, including in layers with tied weights.

        Returns
        -------
        Layer
            This layer.
        """
        for param in self.params:
            metadata = get_metadata(param)
            metadata.trainable = False
            metadata.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Make the frozen parameters of this layer and its sublayers trainable again.

        Returns
        -------
        Layer
            This layer.
        """
        for variable in filter(is_frozen, self.variables().values()):
            metadata = get_metadata(variable)
            metadata.trainable = True
            metadata.frozen = False
        return self

    def weight(self, source: Weight, shape: Shape, name: str) -> TensorVariable:
        """Create or validate a weight.

        Parameters
        ----------
        source : initializer, array or variable
            An initializer is sampled, an array is copied as float32, and a variable is tied.
        shape : tuple of int
            The expected shape.
        name : str
            The name of the weight in error messages.

        Returns
        -------
        tensor
            The weight, of shape `shape`.
        """
        if isinstance(source, Initializer):
            return source(shape)
        weight = source if isinstance(source, Variable) else shared(floatX(source))
        actual_shape = weight.get_value(borrow=True).shape if isinstance(weight, SharedVariable) else weight.type.shape
        if len(actual_shape) != len(shape) or any(
            size not in (None, n) for size, n in zip(actual_shape, shape, strict=True)
        ):
            raise ValueError(f"{type(self).__name__} expected {name} of shape {shape}, but got shape {actual_shape}.")
        if not isinstance(source, Variable) and not np.isfinite(weight.get_value()).all():
            raise ValueError(f"{type(self).__name__} got a value for {name} that contains NaN or infinity.")
        return weight

    def features(self, x: TensorVariable, size: int | None, axes: str = "...") -> TensorVariable:
        """Assert the rank of `x` and the size of its last axis.

        Parameters
        ----------
        x : tensor of shape (..., size)
            The input to validate.
        size : int or None
            The expected number of features. None accepts any number.
        axes : str
            The names of the leading axes, such as "batch, time". "..." accepts any number of axes.

        Returns
        -------
        tensor
            `x`, with the shape assertion attached.
        """
        message = (
            f"{escape_braces(repr(self))} expected input of shape ({axes}, {size or 'channels'}), but got shape {{}}."
        )
        leading_ndim = max(x.ndim - 1, 0) if axes == "..." else len(axes.split())
        return assert_shape(x, [*[None] * leading_ndim, size], message, x)

    def title(self) -> str:
        """Format the class name and settings of the layer, without its sublayers.

        Returns
        -------
        str
            A single line, such as `Dense(n_in=4, n_out=3)`.
        """
        settings = (f"{name}={text}" for name, value in vars(self).items() if (text := _format_setting(value)))
        return f"{type(self).__name__}({', '.join(settings)})"

    def __repr__(self) -> str:
        return self.title()

    def __str__(self) -> str:
        return "\n".join([self.title(), *(indent(f"{path}: {child}", "  ") for path, child in self.children().items())])

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


def _format_setting(value: object) -> str | None:
    """Format `value` for `Layer.title`, or return None if it is not a displayable setting."""
    is_shape = isinstance(value, tuple) and value and all(isinstance(size, int) for size in value)
    if is_shape or isinstance(value, int | float | str):
        return repr(value)
    return getattr(value, "__name__", None) if callable(value) else None


def is_frozen(variable: TensorVariable) -> bool:
    return get_metadata(variable).frozen


def is_builtin(definition: object) -> bool:
    """Return whether the class or function `definition` is defined in nnlib."""
    return str(getattr(definition, "__module__", "")).startswith("nnlib.")


def get_head(output: object) -> Head | None:
    """Return the `Head` in the metadata of `output`, or None if `output` is not from `Logistic` or `CRF`."""
    head = get_metadata(output).head if isinstance(output, Variable) else None
    return head if head is not None and head.output is output else None


def build_head_cost(head: Head, label: TensorLike, min_probability: float | None = None) -> TensorVariable:
    """Return the cost of the `Logistic` or `CRF` layer that computed `head`."""
    if head.custom_cost:
        options = {"mask": head.mask, "min_probability": min_probability}
        return head.custom_cost(label, **{name: value for name, value in options.items() if value is not None})
    return softmax_cross_entropy(head.logits, label, head.mask, from_logits=True, min_probability=min_probability)
