"""Update rules. Each rule takes lists of parameters and gradients, and returns `Updates`."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_fraction, check_int, check_non_negative, check_positive
from nnlib.ops.compiler_hints import sum_squares
from nnlib.ops.sparse_gradients import find_embedding_matrices
from nnlib.optimizers.updates import Rate, Updates, make_updates, pair_gradients
from nnlib.variables import get_value_shape

_make_finite_updates = partial(make_updates, keeps_finite=True)


def _check_epsilon(epsilon: float) -> float:
    if check_positive("epsilon", epsilon) < 1e-37:
        raise ValueError(
            f"epsilon must be at least 1e-37, because smaller values underflow in float32, but is {epsilon}."
        )
    return float(epsilon)


def sgd(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 0.01,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
) -> Updates:
    """Return the updates of stochastic gradient descent, with optional momentum.

    For each parameter `p` with gradient `g`, and state that starts at zero::

        velocity ← momentum · velocity + g
        p ← p - lr · velocity                     (classical)
        p ← p - lr · (g + momentum · velocity)    (Nesterov)

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    momentum : float in [0, 1)
        The decay rate of the velocity. With 0, no state is stored.
    nesterov : bool
        Whether to use Nesterov momentum, which requires `momentum > 0`.
    weight_decay : float
        The L2 coefficient: `weight_decay · p` is added to the gradient.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=sgd([w], [T.grad(w**2, w)], learning_rate=0.25))()
    >>> print(f"{w.get_value():.3f}")
    0.500
    """
    momentum = check_fraction("momentum", momentum)
    if nesterov and not momentum:
        raise ValueError("nesterov=True requires momentum > 0, but momentum is 0.")

    def apply_gradient(p: Tensor, g: Tensor, lr: Tensor, t: Tensor) -> list[Tensor]:
        return [p - lr * g]

    def apply_momentum(p: Tensor, g: Tensor, lr: Tensor, t: Tensor, velocity: Tensor) -> list[Tensor]:
        velocity = momentum * velocity + g
        return [p - lr * (g + momentum * velocity if nesterov else velocity), velocity]

    if momentum:
        return _make_finite_updates(
            apply_momentum, params, grads, learning_rate, state=["velocity"], weight_decay=weight_decay
        )
    return _make_finite_updates(
        apply_gradient, params, grads, learning_rate, weight_decay=weight_decay, rests_without_gradient=True
    )


def adagrad(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 0.01,
    *,
    epsilon: float = 1e-10,
    weight_decay: float = 0.0,
) -> Updates:
    """Return the updates of Adagrad (Duchi et al., 2011).

    For each parameter `p` with gradient `g`, and state that starts at zero::

        sum_g2 ← sum_g2 + g²
        p ← p - lr · g / (√sum_g2 + epsilon)

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    epsilon : float
        Prevents division by zero. It must be at least 1e-37.
    weight_decay : float
        The L2 coefficient: `weight_decay · p` is added to the gradient.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=adagrad([w], [T.grad(w**2, w)]))()
    >>> print(f"{w.get_value():.3f}")
    0.990
    """
    epsilon = _check_epsilon(epsilon)

    def update_parameter(p: Tensor, g: Tensor, lr: Tensor, t: Tensor, sum_g2: Tensor) -> list[Tensor]:
        sum_g2 = sum_g2 + g**2
        return [p - lr * g / (T.sqrt(sum_g2) + epsilon), sum_g2]

    return _make_finite_updates(
        update_parameter,
        params,
        grads,
        learning_rate,
        state=["sum_g2"],
        weight_decay=weight_decay,
        rests_without_gradient=True,
    )


def rmsprop(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 0.001,
    *,
    rho: float = 0.9,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Updates:
    """Return the updates of RMSProp (Tieleman and Hinton, 2012).

    For each parameter `p` with gradient `g`, and state that starts at zero::

        mean_g2 ← rho · mean_g2 + (1 - rho) · g²
        p ← p - lr · g / (√mean_g2 + epsilon)

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    rho : float in [0, 1)
        The decay rate of the moving average.
    epsilon : float
        Prevents division by zero. It must be at least 1e-37.
    weight_decay : float
        The L2 coefficient: `weight_decay · p` is added to the gradient.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=rmsprop([w], [T.grad(w**2, w)]))()
    >>> print(f"{w.get_value():.3f}")
    0.997
    """
    rho = check_fraction("rho", rho)
    epsilon = _check_epsilon(epsilon)

    def update_parameter(p: Tensor, g: Tensor, lr: Tensor, t: Tensor, mean_g2: Tensor) -> list[Tensor]:
        mean_g2 = rho * mean_g2 + (1 - rho) * g**2
        return [p - lr * g / (T.sqrt(mean_g2) + epsilon), mean_g2]

    return _make_finite_updates(
        update_parameter, params, grads, learning_rate, state=["mean_g2"], weight_decay=weight_decay
    )


def adadelta(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 1.0,
    *,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    weight_decay: float = 0.0,
) -> Updates:
    """Return the updates of Adadelta (Zeiler, 2012).

    For each parameter `p` with gradient `g`, and state that starts at zero::

        mean_g2 ← rho · mean_g2 + (1 - rho) · g²
        Δ = g · √((mean_delta2 + epsilon) / (mean_g2 + epsilon))
        mean_delta2 ← rho · mean_delta2 + (1 - rho) · Δ²
        p ← p - lr · Δ

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    rho : float in [0, 1)
        The decay rate of both moving averages.
    epsilon : float
        Prevents division by zero. It must be at least 1e-37.
    weight_decay : float
        The L2 coefficient: `weight_decay · p` is added to the gradient.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=adadelta([w], [T.grad(w**2, w)]))()
    >>> print(f"{w.get_value():.3f}")
    0.996
    """
    rho = check_fraction("rho", rho)
    epsilon = _check_epsilon(epsilon)

    def update_parameter(
        p: Tensor, g: Tensor, lr: Tensor, t: Tensor, mean_g2: Tensor, mean_delta2: Tensor
    ) -> list[Tensor]:
        mean_g2 = rho * mean_g2 + (1 - rho) * g**2
        delta = T.sqrt((mean_delta2 + epsilon) / (mean_g2 + epsilon)) * g
        mean_delta2 = rho * mean_delta2 + (1 - rho) * delta**2
        return [p - lr * delta, mean_g2, mean_delta2]

    state = ["mean_g2", "mean_delta2"]
    return _make_finite_updates(update_parameter, params, grads, learning_rate, state=state, weight_decay=weight_decay)


def _make_adam_update(beta1: float, beta2: float, epsilon: float, decay: float) -> Callable[..., list[Tensor]]:
    beta1 = check_fraction("beta1", beta1)
    beta2 = check_fraction("beta2", beta2)
    epsilon = _check_epsilon(epsilon)

    def update_parameter(p: Tensor, g: Tensor, lr: Tensor, t: Tensor, m: Tensor, v: Tensor) -> list[Tensor]:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        m_hat = m / (1 - T.constant(beta1, dtype=t.dtype) ** t)
        v_hat = v / (1 - T.constant(beta2, dtype=t.dtype) ** t)
        step = m_hat / (T.sqrt(v_hat) + epsilon)
        return [p - lr * (step + decay * p if decay else step), m, v]

    return update_parameter


def adam(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 0.001,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Updates:
    """Return the updates of Adam (Kingma and Ba, 2015).

    For each parameter `p` with gradient `g`, at step `t` = 1, 2, ..., and with state that starts at zero::

        m ← beta1 · m + (1 - beta1) · g
        v ← beta2 · v + (1 - beta2) · g²
        m_hat = m / (1 - beta1^t)
        v_hat = v / (1 - beta2^t)
        p ← p - lr · m_hat / (√v_hat + epsilon)

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    beta1, beta2 : float in [0, 1)
        The decay rates of the moving averages `m` and `v`.
    epsilon : float
        Prevents division by zero. It must be at least 1e-37.
    weight_decay : float
        The L2 coefficient: `weight_decay · p` is added to the gradient.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=adam([w], [T.grad(w**2, w)]))()
    >>> print(f"{w.get_value():.3f}")
    0.999
    """
    update_parameter = _make_adam_update(beta1, beta2, epsilon, decay=0.0)
    return _make_finite_updates(
        update_parameter, params, grads, learning_rate, state=["m", "v"], weight_decay=weight_decay
    )


def adamw(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 0.001,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
) -> Updates:
    """Return the updates of Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    For each parameter `p` with gradient `g`, at step `t` = 1, 2, ..., and with state that starts at zero::

        m ← beta1 · m + (1 - beta1) · g
        v ← beta2 · v + (1 - beta2) · g²
        m_hat = m / (1 - beta1^t)
        v_hat = v / (1 - beta2^t)
        p ← p - lr · (m_hat / (√v_hat + epsilon) + weight_decay · p)

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    beta1, beta2 : float in [0, 1)
        The decay rates of the moving averages `m` and `v`.
    epsilon : float
        Prevents division by zero. It must be at least 1e-37.
    weight_decay : float
        The coefficient of the decoupled decay, which is excluded from the moving averages.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=adamw([w], [T.grad(w**2, w)], 0.1, weight_decay=0.5))()
    >>> print(f"{w.get_value():.3f}")
    0.850
    """
    update_parameter = _make_adam_update(beta1, beta2, epsilon, check_non_negative("weight_decay", weight_decay))
    return _make_finite_updates(update_parameter, params, grads, learning_rate, state=["m", "v"])


def _orthogonalize_matrix(G: Tensor, is_tall: bool, iterations: int) -> Tensor:
    """Return `G` with singular values close to 1, computed by a quintic Newton-Schulz iteration."""
    X = G / (T.sqrt(sum_squares(G)) + 1e-7)
    for _ in range(iterations):
        A = X.T @ X if is_tall else X @ X.T  # `A` is the smaller of the two Gram matrices
        B = -4.7750 * A + 2.0315 * (A @ A)
        X = (3.4445 * X + (X @ B if is_tall else B @ X)).astype(G.dtype)
    return X


def muon(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    learning_rate: Rate = 0.001,
    *,
    momentum: float = 0.95,
    iterations: int = 5,
    weight_decay: float = 0.01,
) -> Updates:
    """Return the updates of Muon (Jordan et al., 2024), which orthogonalizes the momentum of each weight matrix.

    Scalars, vectors and embedding matrices are updated by `adamw`. A convolution kernel is flattened to a matrix with
    one row for each output channel. The step is scaled to the typical RMS of an AdamW step (Liu et al., 2025), so both
    rules can share a learning rate. For a matrix `p` of shape (rows, columns) with gradient `g`::

        m ← momentum · m + g
        O = newton_schulz(g + momentum · m)
        p ← p - lr · (0.2 · √max(rows, columns) · O + weight_decay · p)

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    momentum : float in [0, 1)
        The decay rate of the Nesterov momentum `m`.
    iterations : int
        The number of Newton-Schulz iterations.
    weight_decay : float
        The coefficient of the decoupled decay, which is excluded from the moving averages.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> _ = nnlib.function([], updates=muon([w], [T.grad(w**2, w)], learning_rate=0.1))()
    >>> print(f"{w.get_value():.3f}")
    0.899
    """
    momentum = check_fraction("momentum", momentum)
    iterations = check_int("iterations", iterations)
    decay = check_non_negative("weight_decay", weight_decay)
    gradients = pair_gradients(params, grads)
    embedding_matrices = find_embedding_matrices(gradients.values())
    matrices = {param for param in gradients if param.ndim > 1 and param not in embedding_matrices}
    apply_adamw = _make_adam_update(0.9, 0.999, 1e-8, decay)

    def update_parameter(p: Tensor, g: Tensor, lr: Tensor, t: Tensor, m: Tensor, *v: Tensor) -> list[Tensor]:
        if p not in matrices:
            return apply_adamw(p, g, lr, t, m, *v)
        row_count = get_value_shape(p)[0]
        column_count = math.prod(get_value_shape(p)[1:])
        m = momentum * m + g
        nesterov_momentum = (g + momentum * m).astype(p.dtype).reshape((row_count, column_count))
        direction = _orthogonalize_matrix(nesterov_momentum, row_count > column_count, iterations)
        return [p - lr * (0.2 * math.sqrt(max(row_count, column_count)) * direction.reshape(p.shape) + decay * p), m]

    return _make_finite_updates(
        update_parameter,
        gradients,
        gradients.values(),
        learning_rate,
        state=lambda p: ["m"] if p in matrices else ["m", "v"],
    )
