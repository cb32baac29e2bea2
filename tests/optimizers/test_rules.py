from functools import partial

import jax
import numpy as np
import optax
import pytensor
import pytensor.tensor as T
import pytest
from support import draw_normal

import nnlib
from nnlib.optimizers import adadelta, adagrad, adam, adamw, cosine_decay, rmsprop, sgd

RULES = {
    "sgd": (sgd, optax.sgd(0.01)),
    "momentum": (partial(sgd, learning_rate=0.05, momentum=0.9), optax.sgd(0.05, 0.9)),
    "nesterov": (partial(sgd, momentum=0.8, nesterov=True), optax.sgd(0.01, 0.8, nesterov=True)),
    "decay": (partial(sgd, weight_decay=0.3), optax.chain(optax.add_decayed_weights(0.3), optax.sgd(0.01))),
    "adagrad": (partial(adagrad, learning_rate=0.1), optax.adagrad(0.1, 0, 1e-20)),
    "rmsprop": (rmsprop, optax.rmsprop(0.001, eps_in_sqrt=False)),
    "adadelta": (adadelta, optax.adadelta(1.0, rho=0.95)),
    "adam": (adam, optax.adam(0.001)),
    "adam, tuned": (partial(adam, beta1=0.5, beta2=0.9, epsilon=0.1), optax.adam(0.001, 0.5, 0.9, 0.1)),
    "adamw": (partial(adamw, learning_rate=0.05, weight_decay=0.2), optax.adamw(0.05, weight_decay=0.2)),
    "schedule": (partial(adam, learning_rate=cosine_decay(0.1, 15)), optax.adam(optax.cosine_decay_schedule(0.1, 15))),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-8)])
@pytest.mark.parametrize("name", RULES)
def test_twenty_steps_match_optax(name, dtype, tolerance):
    rule, reference = RULES[name]
    start, targets = draw_normal(20, 3, dtype=dtype), draw_normal(20, 20, 3, seed=1, dtype=dtype)
    w, target = nnlib.shared(start), T.tensor3(dtype=dtype)
    updates = rule([w], [w**3 / 4 - target[0]])
    nnlib.function([target], updates=updates).epoch(targets, batch_size=1)

    with jax.enable_x64(True):
        expected = start.astype("float64")
        state = reference.init(expected)
        for target in targets:
            change, state = reference.update(expected**3 / 4 - target, state, expected)
            expected = expected + np.asarray(change)
    np.testing.assert_allclose(w.get_value(), expected, atol=tolerance)
    assert updates.step.get_value() == 20


@pytest.mark.parametrize("make", [nnlib.shared, pytensor.shared])
def test_a_scalar_float32_parameter_stays_float32(make):
    w, x = make(np.float32(1)), T.scalar()
    updates = adam([w], [T.grad(w * x, w)])
    assert {new.dtype for old, new in updates.items() if old is not updates.step} == {"float32"}
    nnlib.function([x], updates=updates)(2.0)
    assert (w.get_value().dtype, w.get_value()) == (np.float32, pytest.approx(0.999))


def test_updates_run_under_stock_pytensor():
    w = nnlib.shared([1.0, 2.0])
    step = pytensor.function([], updates=sgd([w], [w], 0.5, momentum=0.5), mode="FAST_COMPILE")
    step(), step()
    np.testing.assert_allclose(w.get_value(), [0, 0])


def test_changing_the_rate_does_not_recompile(caplog):
    w = nnlib.shared(0.0)
    updates = sgd([w], [T.ones(())], learning_rate=1)
    step = nnlib.function([], updates=updates)
    with jax.log_compiles():
        step()
        assert "Compiling" in caplog.text
        caplog.clear()
        updates.learning_rate.set_value(10)
        step()
    assert (w.get_value(), caplog.text) == (-11, "")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: sgd([w, w], [w]), "2 params but 1 grads"),
        (lambda w: sgd([], []), "no params"),
        (lambda w: sgd(w, w), "list"),
        (lambda w: sgd([w * 2], [w]), "shared"),
        (lambda w: sgd([w], [w[:1]]), r"\(1,\).*\(2,\)"),
        (lambda w: sgd([w], [w], -1), "learning_rate.*-1"),
        (lambda w: sgd([w], [w], nesterov=True), "momentum"),
        (lambda w: adam([w], [w], lr=0.1), "lr"),
        (lambda w: adam([w], [w], beta2=1), "beta2.*1"),
        (lambda w: adadelta([w], [w], epsilon=0), "epsilon"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(nnlib.shared([1.0, 2.0]))
