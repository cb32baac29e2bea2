"""Containers that apply layers in sequence."""

from collections.abc import Iterator, Sequence
from itertools import islice
from textwrap import indent
from typing import Any

import pytensor.tensor as T
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib.layers.activations import Activation, get_activation
from nnlib.layers.base import Layer, is_builtin
from nnlib.ops.assertions import assert_shape, escape_braces, get_shape
from nnlib.ops.mask_propagation import mask_after, set_output_mask
from nnlib.ops.masks import left_align, left_align_mask, to_mask


def count_state_arrays(layer: Any) -> int:
    """Return the number of arrays in the state of `layer`, or 0 if `layer` is stateless."""
    return len(layer.zero_state(1)) if hasattr(layer, "unroll") else 0


def _apply_layer(layer: Layer | Activation, x: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    return layer(x, mask) if isinstance(layer, Layer) else layer(x)


class Sequential(Layer):
    """Apply layers in sequence.

    The mask is passed to each layer, until a layer pools over the masked axes. `zero_state`, `unroll` and `step`
    operate on the concatenated states of all stateful layers.

    Parameters
    ----------
    *layers : Layer, callable or str
        Layers, functions of one tensor, or names of activation functions, in order of application.

    Examples
    --------
    >>> from nnlib.layers import Dense, Logistic, relu
    >>> Sequential(Dense(4, 8), relu, Logistic(8, 3)).params
    [layers.0.W, layers.0.b, layers.2.W, layers.2.b]
    """

    def __init__(self, *layers: Layer | Activation | str) -> None:
        if layers and isinstance(layers[0], list | tuple):
            raise TypeError("Sequential takes layers as separate arguments. Use Sequential(*layers).")
        self.layers: list[Any] = [get_activation(layer) for layer in layers]

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        input_mask = mask
        for layer in self.layers:
            output = _apply_layer(layer, x, mask)
            mask = mask_after(x, output, mask)
            x = output
        return set_output_mask(x, input_mask, mask)

    def zero_state(self, batch_size: int | Variable) -> tuple[Any, ...]:
        """Return the zero states of all stateful layers.

        Parameters
        ----------
        batch_size : int or scalar variable
            The number of sequences. The state consists of NumPy arrays for an integer, and of tensors for a variable.

        Returns
        -------
        tuple of arrays or tensors
            The elements of all states, concatenated in layer order.
        """
        states = (layer.zero_state(batch_size) for layer in self.layers if hasattr(layer, "unroll"))
        return tuple(part for state in states for part in state)

    def unroll(
        self, x: TensorLike, state: Sequence[TensorLike] | None = None, mask: TensorLike | None = None
    ) -> tuple[TensorVariable, tuple]:
        """Run the layer over sequences, starting from `state`.

        Parameters
        ----------
        x : tensor of shape (batch, time, ...)
            The input sequences.
        state : tuple of tensors, optional
            The initial state, with the shapes of `zero_state(batch)`. Zeros by default.
        mask : tensor of shape (batch, time), optional
            1 at time steps with data and 0 at padding.

        Returns
        -------
        output : tensor of shape (batch, time, ...)
            The output at every time step.
        state : tuple of tensors
            The state after the last time step.
        """
        x = T.as_tensor_variable(x)
        final_states = list[TensorVariable]()
        mask = None if mask is None else T.as_tensor_variable(mask)
        for layer, is_recurrent, layer_state in self._iter_layer_states(state):
            output, final_state = (
                layer.unroll(x, layer_state, mask) if is_recurrent else (_apply_layer(layer, x, mask), ())
            )
            mask = mask_after(x, output, mask)
            x = output
            final_states.extend(final_state)
        return x, tuple(final_states)

    def step(self, x: TensorLike, state: Sequence[TensorLike] | None = None) -> tuple[TensorVariable, tuple]:
        """Run the layer for one time step.

        Parameters
        ----------
        x : tensor of shape (batch, ...)
            The input at this time step.
        state : tuple of tensors, optional
            The initial state, with the shapes of `zero_state(batch)`. Zeros by default.

        Returns
        -------
        output : tensor of shape (batch, ...)
            The output at this time step.
        state : tuple of tensors
            The next state.
        """
        x = T.as_tensor_variable(x)
        final_states = list[TensorVariable]()
        for layer, is_recurrent, layer_state in self._iter_layer_states(state):
            x, final_state = layer.step(x, layer_state) if is_recurrent else (layer(x), ())
            final_states.extend(final_state)
        return x, tuple(final_states)

    def _iter_layer_states(self, state: Sequence[TensorLike] | None) -> Iterator[tuple[Any, bool, tuple | None]]:
        """Yield each layer, whether it is stateful, and its slice of `state`."""
        if not is_builtin(type(self).apply) and is_builtin(type(self).unroll):
            raise TypeError(
                f"{type(self).__name__} overrides apply, so it must also override unroll and step to carry a state."
            )
        state_sizes = [count_state_arrays(layer) for layer in self.layers]
        if state is not None and len(state) != (expected := sum(state_sizes)):
            raise TypeError(f"state must be a tuple of {expected} arrays, as from zero_state, but has {len(state)}.")
        state_arrays = iter(state or ())
        for layer, size in zip(self.layers, state_sizes, strict=True):
            if state and not size and getattr(layer, "mixes_steps", False):
                raise TypeError(
                    f"{layer!r} has no state, so it would lose its context at each chunk boundary, unlike the stateful "
                    "layers. Use full sequences, or for attention and positional encoding, set window and rotary=True."
                )
            yield layer, size > 0, None if state is None else tuple(islice(state_arrays, size))

    @property
    def mixes_steps(self) -> bool:  # type: ignore[override]
        return any(getattr(layer, "mixes_steps", False) for layer in self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        """Return the layer at `index`, or a `Sequential` that shares the selected layers if `index` is a slice."""
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer | Activation]:
        return iter(self.layers)

    def __repr__(self) -> str:
        names = (getattr(layer, "__name__", None) or repr(layer) for layer in self.layers)
        return f"{type(self).__name__}({', '.join(names)})"

    def __str__(self) -> str:
        labels_by_path = {
            f"layers.{index}": getattr(layer, "__name__", layer) for index, layer in enumerate(self.layers)
        }
        lines = (f"{path.removeprefix('layers.')}: {part}" for path, part in (labels_by_path | self.children()).items())
        return "\n".join([type(self).__name__, *(indent(line, "  ") for line in lines)])


class Residual(Sequential):
    """A residual connection, `shortcut(x) + layers(x)` (He et al., 2016).

    Parameters
    ----------
    *layers : Layer, callable or str
        Layers, functions of one tensor, or names of activation functions, in order of application.
    shortcut : Layer, optional
        Projects `x` to the output shape of `layers`. The identity by default.

    Examples
    --------
    >>> nnlib.predict(Residual(T.square), [[3.0]])
    array([[12.]])
    """

    def __init__(self, *layers: Layer | Activation | str, shortcut: Layer | None = None) -> None:
        super().__init__(*layers)
        self.shortcut = shortcut

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        branch = super().apply(x, mask)
        output_mask = mask_after(x, branch, mask)
        return set_output_mask(
            self._add_shortcut(x, mask, branch, is_left_aligned=output_mask not in (mask, None)), mask, output_mask
        )

    def unroll(
        self, x: TensorLike, state: Sequence[TensorLike] | None = None, mask: TensorLike | None = None
    ) -> tuple[TensorVariable, tuple]:
        branch, state = super().unroll(x, state, mask)
        return self._add_shortcut(x, mask, branch), state

    def step(self, x: TensorLike, state: Sequence[TensorLike] | None = None) -> tuple[TensorVariable, tuple]:
        branch, state = super().step(x, state)
        return self._add_shortcut(x, None, branch), state

    def _add_shortcut(
        self, x: TensorLike, mask: TensorLike | None, branch: TensorVariable, is_left_aligned: bool = False
    ) -> TensorVariable:
        """Return `shortcut(x) + branch`.

        `is_left_aligned` is True if the branch resized and left-aligned the sequences.
        """
        x = T.as_tensor_variable(x)
        if is_left_aligned:
            mask = to_mask(mask, x, 2)
            x = left_align(x, mask)
            mask = left_align_mask(mask)
        x = x if self.shortcut is None else self.shortcut(x, mask)
        message = f"{escape_braces(repr(self))} cannot add a branch of shape {{}} to shape {{}}. Pass shortcut."
        return x + assert_shape(branch, get_shape(x), message, branch, x)
