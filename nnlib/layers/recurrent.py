"""Recurrent layers: stacks of cells, run over (batch, time, features)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as T
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_fraction, check_int
from nnlib.initializers import Initializer
from nnlib.layers.base import Layer
from nnlib.layers.cells import Cell, GRUCell, LSTMCell, RNNCell, State
from nnlib.metadata import get_metadata
from nnlib.ops.assertions import assert_shape, escape_braces
from nnlib.ops.graph_utils import to_float_tensor
from nnlib.ops.masks import apply_mask, to_mask
from nnlib.ops.random import apply_dropout


class Recurrent(Layer):
    """A stack of recurrent cells, from (batch, time, n_in) to (batch, time, n_out).

    A masked time step leaves the state unchanged and outputs zeros. The state is a tuple, (h,) or (h, c), of arrays
    of shape (cells, batch, n_hidden). The attribute `cells` is ordered by layer, with each backward cell after its
    forward cell.

    Parameters
    ----------
    cell : type
        A subclass of `Cell`.
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    n_layers : int
        The number of stacked layers.
    bidirectional : bool
        Whether each layer also runs backward in time. The two outputs are concatenated, so `n_out = 2 · n_hidden`.
    dropout : float
        The dropout rate between layers.
    variational_dropout : float
        The dropout rate of each cell's input and of h in `h U`, with one dropout mask for all time steps of a
        sequence (Gal and Ghahramani, 2016).
    weight_dropout : float
        The dropout rate of the elements of `U` (Merity et al., 2017).
    **settings
        Passed to each cell, such as `W`, `U` and `b`. Arrays and variables require a single cell; otherwise pass
        initializers, or set the values of `cells[i].W` after construction.

    Examples
    --------
    >>> Recurrent(GRUCell, 3, 8, bidirectional=True).n_out
    16
    """

    def __init__(
        self,
        cell: type[Cell],
        n_in: int,
        n_hidden: int,
        n_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        variational_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        **settings: Any,
    ) -> None:
        if not (isinstance(cell, type) and issubclass(cell, Cell)):
            raise TypeError(f"cell must be a subclass of Cell, but is {cell!r}.")
        self.n_in = check_int("n_in", n_in)
        self.n_hidden = check_int("n_hidden", n_hidden)
        self.n_layers = check_int("n_layers", n_layers)
        self.bidirectional = bool(bidirectional)
        self.dropout = check_fraction("dropout", dropout)
        self.variational_dropout = check_fraction("variational_dropout", variational_dropout)
        self.weight_dropout = check_fraction("weight_dropout", weight_dropout)
        layer_input_sizes = [n_in] + [self.n_out] * (n_layers - 1)
        cell_input_sizes = [size for size in layer_input_sizes for _ in range(self._direction_count)]
        for name in ("W", "U", "b"):
            if len(cell_input_sizes) > 1 and name in settings and not isinstance(settings[name], Initializer):
                raise ValueError(
                    f"{name} would be the same in all {len(cell_input_sizes)} cells. Set cells[i].{name} instead."
                )
        self.cells = [cell(size, n_hidden, **settings) for size in cell_input_sizes]

    @property
    def _direction_count(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def n_out(self) -> int:
        return self.n_hidden * self._direction_count

    def zero_state(self, batch_size: int | Variable) -> tuple[Any, ...]:
        """Return an all-zero state.

        Parameters
        ----------
        batch_size : int or scalar variable
            The number of sequences. The state consists of NumPy arrays for an integer, and of tensors for a variable.

        Returns
        -------
        tuple of arrays or tensors
            (h,) or (h, c), each of shape (cells, batch, n_hidden).
        """
        first_cell = self.cells[0]
        zeros = T.zeros if isinstance(batch_size, Variable) else np.zeros
        return tuple(
            zeros((len(self.cells), batch_size, self.n_hidden), first_cell.U.dtype) for _ in range(first_cell.n_states)
        )

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.unroll(x, None, mask)[0]

    def unroll(
        self, x: TensorLike, state: Sequence[TensorLike] | None = None, mask: TensorLike | None = None
    ) -> tuple[Tensor, State]:
        """Run the layer over sequences, starting from `state`.

        Parameters
        ----------
        x : tensor of shape (batch, time, n_in)
            The input sequences.
        state : tuple of tensors, optional
            The initial state, with the shapes of `zero_state(batch)`. Zeros by default.
        mask : tensor of shape (batch, time), optional
            1 at time steps with data and 0 at padding.

        Returns
        -------
        output : tensor of shape (batch, time, n_out)
            The output at every time step.
        state : tuple of tensors
            The state after the last time step.
        """
        x = self.features(to_float_tensor(x), self.n_in, "batch, time")
        initial_states = self._split_state(state, x)
        mask = None if mask is None else to_mask(mask, x, 2).T
        final_states: list[list[Tensor]] = []
        x = apply_mask(x.swapaxes(0, 1), mask)  # the cells take time-major input
        for layer_index in range(self.n_layers):
            x = apply_dropout(x, self.dropout if layer_index else 0)
            outputs = []
            for direction in range(self._direction_count):
                cell_index = len(final_states)
                time_slice = slice(None, None, -1 if direction else None)
                histories = self._run_cell(
                    self.cells[cell_index],
                    x[time_slice],
                    initial_states[cell_index],
                    None if mask is None else mask[time_slice],
                )
                outputs.append(histories[0][1:][time_slice])
                final_states.append([history[-1] for history in histories])
            x = T.concatenate(outputs, axis=2)
            get_metadata(x).is_non_causal = self.bidirectional
        output = T.specify_shape(apply_mask(x, mask).swapaxes(0, 1), (None, None, self.n_out))
        get_metadata(output).is_bidirectional = self.bidirectional
        return output, self._stack_states(final_states)

    def step(self, x: TensorLike, state: Sequence[TensorLike] | None = None) -> tuple[Tensor, State]:
        """Run the layer for one time step. This method is for inference, and applies no dropout.

        Parameters
        ----------
        x : tensor of shape (batch, n_in)
            The input at this time step.
        state : tuple of tensors, optional
            The initial state, with the shapes of `zero_state(batch)`. Zeros by default.

        Returns
        -------
        output : tensor of shape (batch, n_out)
            The output at this time step.
        state : tuple of tensors
            The next state.
        """
        if self.bidirectional:
            raise ValueError(
                "step is unavailable with bidirectional=True, which requires the full sequence. Use unroll."
            )
        x = self.features(to_float_tensor(x), self.n_in, "batch")
        final_states = []
        for cell, initial_state in zip(self.cells, self._split_state(state, x), strict=True):
            final_states.append(cell.step(x, initial_state))
            x = final_states[-1][0]
        return x, self._stack_states(final_states)

    def _run_cell(self, cell: Cell, x: Tensor, state: State, mask: Tensor | None) -> list[Tensor]:
        dropout_mask = None
        if self.variational_dropout:
            x = apply_dropout(x, self.variational_dropout, shared_axis=0)
            dropout_mask = apply_dropout(T.ones_like(state[0]), self.variational_dropout)
        return cell.histories(x, state, mask, apply_dropout(cell.U, self.weight_dropout), dropout_mask)

    def _split_state(self, state: Sequence[TensorLike] | None, x: Tensor) -> list[State]:
        """Validate `state`, and return the initial state of each cell."""
        cell_count = len(self.cells)
        n_states = self.cells[0].n_states
        if state is None:
            state = self.zero_state(x.shape[0])
        elif not isinstance(state, tuple | list) or len(state) != n_states:
            raise TypeError(f"The state of {self!r} must be a tuple of {n_states} arrays, as zero_state returns.")
        message = f"{escape_braces(repr(self))} expected a state of shape ({cell_count}, batch, {self.n_hidden}), "
        message += "but got shape {} for input of shape {}."
        parts = [
            assert_shape(part, [cell_count, x.shape[0], self.n_hidden], message, part, x)
            for part in map(to_float_tensor, state)
        ]
        return [tuple(part[cell_index] for part in parts) for cell_index in range(cell_count)]

    @staticmethod
    def _stack_states(states: Sequence[Sequence[Tensor]]) -> State:
        return tuple(T.stack(parts) for parts in zip(*states, strict=True))


class RNN(Recurrent):
    """A stack of Elman cells, `h' = activation(x W + b + h U)`.

    See `RNNCell` for the cell, and `Recurrent` for shapes and masking.

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    n_layers : int
        The number of stacked layers.
    **settings
        The keyword arguments of `Recurrent` and `RNNCell`. `activation` is "tanh" by default.

    Examples
    --------
    >>> [h.shape for h in RNN(3, 8, n_layers=2).zero_state(4)]
    [(2, 4, 8)]
    """

    def __init__(self, n_in: int, n_hidden: int, n_layers: int = 1, **settings: Any) -> None:
        super().__init__(RNNCell, n_in, n_hidden, n_layers, **settings)


class GRU(Recurrent):
    """A stack of gated recurrent units, with the state (h,).

    See `GRUCell` for the cell, and `Recurrent` for shapes and masking.

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    n_layers : int
        The number of stacked layers.
    **settings
        The keyword arguments of `Recurrent` and `GRUCell`.

    Examples
    --------
    >>> [h.shape for h in GRU(3, 8, n_layers=2).zero_state(4)]
    [(2, 4, 8)]
    """

    def __init__(self, n_in: int, n_hidden: int, n_layers: int = 1, **settings: Any) -> None:
        super().__init__(GRUCell, n_in, n_hidden, n_layers, **settings)


class LSTM(Recurrent):
    """A stack of long short-term memory cells, with the state (h, c).

    See `LSTMCell` for the cell, and `Recurrent` for shapes and masking.

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    n_layers : int
        The number of stacked layers.
    forget_bias : float
        Added to the initial bias of the forget gate, unless `b` is an array or a variable.
    **settings
        The keyword arguments of `Recurrent` and `LSTMCell`.

    Examples
    --------
    >>> x = T.tensor3()
    >>> outputs, (h, c) = LSTM(3, 8, n_layers=2).unroll(x)
    >>> [result.shape for result in nnlib.function([x], [outputs, c])(np.ones((4, 10, 3)))]
    [(4, 10, 8), (2, 4, 8)]
    """

    def __init__(self, n_in: int, n_hidden: int, n_layers: int = 1, forget_bias: float = 1.0, **settings: Any) -> None:
        super().__init__(LSTMCell, n_in, n_hidden, n_layers, forget_bias=forget_bias, **settings)
