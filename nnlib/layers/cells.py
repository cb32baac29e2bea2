"""Recurrent cells, which define one time step of one layer and direction. `layers.recurrent` stacks them."""

from abc import abstractmethod
from collections.abc import Sequence

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_finite, check_int
from nnlib.initializers import Constant, GlorotUniform, Initializer, Orthogonal
from nnlib.layers.activations import Activation, get_activation
from nnlib.layers.base import Layer, Weight
from nnlib.ops.recurrence.cell import advance_lstm, split_gates
from nnlib.ops.recurrence.loop import build_recurrence
from nnlib.ops.recurrence.step import RecurrenceInputs

State = tuple[Tensor, ...]


class Cell(Layer):
    """The base class of recurrent cells. A subclass sets `n_gates` and `n_states`, and implements `advance`.

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    W : initializer, array or variable of shape (n_in, n_gates · n_hidden)
        The input weights, with the gates concatenated on the last axis. Glorot uniform by default.
    U : initializer, array or variable of shape (n_hidden, n_gates · n_hidden)
        The recurrent weights, orthogonal by default.
    b : initializer, array or variable of shape (n_gates · n_hidden,)
        The bias, zeros by default.

    Examples
    --------
    >>> class ReluCell(Cell):
    ...     def advance(self, x, h, state):
    ...         return (nnlib.layers.relu(x[0] + h[0]),)
    >>> ReluCell(3, 4).params
    [W, U, b]
    """

    n_gates = 1
    n_states = 1

    def __init__(
        self, n_in: int, n_hidden: int, *, W: Weight = GlorotUniform(), U: Weight = Orthogonal(), b: Weight = Constant()
    ) -> None:
        self.n_in = check_int("n_in", n_in)
        self.n_hidden = check_int("n_hidden", n_hidden)
        gate_width = self.n_gates * self.n_hidden
        self.W = self.weight(W, (self.n_in, gate_width), "W")
        self.U = self.weight(U, (self.n_hidden, gate_width), "U")
        self.b = self.weight(b, (gate_width,), "b")

    @abstractmethod
    def advance(self, x: list[Tensor], h: list[Tensor], state: State) -> Sequence[Tensor]:
        """Compute the next state from the gate projections.

        An implementation may use other weights of the cell. Gradients are derived automatically.

        Parameters
        ----------
        x : list of tensors of shape (batch, n_hidden)
            The input projection of each gate, `input · W + b`.
        h : list of tensors of shape (batch, n_hidden)
            The hidden projection of each gate, `state[0] · U`.
        state : tuple of tensors of shape (batch, n_hidden)
            The current state.

        Returns
        -------
        tuple of tensors of shape (batch, n_hidden)
            The next state, whose first element is the output.
        """

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        raise TypeError(f"A cell computes one time step. For sequences, use Recurrent({type(self).__name__}, ...).")

    def step(self, x: Tensor, state: State) -> State:
        """Run the cell for one time step.

        Parameters
        ----------
        x : tensor of shape (batch, n_in)
            The input.
        state : tuple of tensors of shape (batch, n_hidden)
            The current state.

        Returns
        -------
        tuple of tensors of shape (batch, n_hidden)
            The next state, whose first element is the output.
        """
        projections = (T.dot(x, self.W) + self.b, T.dot(state[0], self.U))
        x_gates, h_gates = (split_gates(projection, self.n_gates) for projection in projections)
        return tuple(self.advance(x_gates, h_gates, state))

    def histories(self, x: Tensor, state: State, mask: Tensor | None, U: Tensor, scale: Tensor | None) -> list[Tensor]:
        """Run the cell over time-major sequences, and return all intermediate states.

        Parameters
        ----------
        x : tensor of shape (time, batch, n_in)
            The input sequences.
        state : tuple of tensors of shape (batch, n_hidden)
            The current state.
        mask : tensor of shape (time, batch), or None
            False at time steps that leave the state unchanged.
        U : tensor of shape (n_hidden, n_gates · n_hidden)
            `self.U` after weight dropout.
        scale : tensor of shape (batch, n_hidden), or None
            The dropout mask that multiplies `state[0]` before the product with `U`.

        Returns
        -------
        list of tensors of shape (time + 1, batch, n_hidden)
            For each state element, its initial value and its value after every time step.
        """
        masks = [] if mask is None else [mask]
        dropout_masks = [] if scale is None else [scale]
        inputs = RecurrenceInputs(x, self.W, self.b, U, list(state), [], masks, dropout_masks)
        return build_recurrence(self.advance, self.n_gates, inputs)


class RNNCell(Cell):
    """The Elman cell: `h' = activation(x W + b + h U)`.

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    activation : callable or str
        A function of one tensor, or the name of one in `nnlib.layers`.
    **weights
        `W`, `U` and `b`, as for `Cell`.

    Examples
    --------
    >>> RNNCell(3, 4).W.type.shape
    (3, 4)
    """

    def __init__(self, n_in: int, n_hidden: int, *, activation: Activation | str = "tanh", **weights: Weight) -> None:
        super().__init__(n_in, n_hidden, **weights)
        self.activation = get_activation(activation)

    def advance(self, x: list[Tensor], h: list[Tensor], state: State) -> State:
        return (self.activation(x[0] + h[0]),)


class GRUCell(Cell):
    """The gated recurrent unit (Cho et al., 2014), with the reset gate applied after `U`, as in PyTorch.

    The gate order is reset (r), update (z) and candidate (n)::

        r = sigmoid(x W_r + b_r + h U_r)
        z = sigmoid(x W_z + b_z + h U_z)
        n = tanh(x W_n + b_n + r · (h U_n + b_candidate))
        h' = z · h + (1 - z) · n

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    b_candidate : initializer, array or variable of shape (n_hidden,)
        The bias of the candidate's hidden projection, zeros by default.
    **weights
        `W`, `U` and `b`, as for `Cell`.

    Examples
    --------
    >>> GRUCell(3, 4).W.type.shape
    (3, 12)
    """

    n_gates = 3

    def __init__(self, n_in: int, n_hidden: int, *, b_candidate: Weight = Constant(), **weights: Weight) -> None:
        super().__init__(n_in, n_hidden, **weights)
        self.b_candidate = self.weight(b_candidate, (self.n_hidden,), "b_candidate")

    def advance(self, x: list[Tensor], h: list[Tensor], state: State) -> State:
        reset = T.sigmoid(x[0] + h[0])
        update = T.sigmoid(x[1] + h[1])
        candidate = T.tanh(x[2] + reset * (h[2] + self.b_candidate))
        return (update * state[0] + (1 - update) * candidate,)


class LSTMCell(Cell):
    """The long short-term memory cell (Hochreiter and Schmidhuber, 1997), with the state (h, c).

    The gate order is input (i), forget (f), candidate (g) and output (o), as in PyTorch::

        i, f, g, o = split(x W + b + h U)
        c' = sigmoid(f) · c + sigmoid(i) · tanh(g)
        h' = sigmoid(o) · tanh(c')

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input features and hidden units.
    forget_bias : float
        Added to the initial bias of the forget gate, unless `b` is an array or a variable.
    **weights
        `W`, `U` and `b`, as for `Cell`.

    Examples
    --------
    >>> LSTMCell(3, 1).b.get_value().tolist()
    [0.0, 1.0, 0.0, 0.0]
    """

    n_gates = 4
    n_states = 2

    def __init__(self, n_in: int, n_hidden: int, *, forget_bias: float = 1.0, **weights: Weight) -> None:
        super().__init__(n_in, n_hidden, **weights)
        if isinstance(weights.get("b", Constant()), Initializer):
            self.b.get_value(borrow=True)[n_hidden : 2 * n_hidden] += check_finite("forget_bias", forget_bias)

    def advance(self, x: list[Tensor], h: list[Tensor], state: State) -> State:
        return advance_lstm(x, h, state)
