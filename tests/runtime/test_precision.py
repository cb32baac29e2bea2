import re

import jax
import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional import ifelse
from support import draw_normal

import nnlib
from nnlib.costs import binary_cross_entropy, huber
from nnlib.layers import GRU, Cell, Conv1D, Dense, Dropout, Logistic, MultiHeadAttention, Recurrent, Sequential
from nnlib.optimizers import adadelta, sgd

SECONDS = 1.7e9 + 10 * np.arange(4)
ELAPSED = SECONDS - SECONDS[0]


def build_scan(step, sequences, initial_states=None, non_sequences=()):
    return pytensor.scan(step, sequences, initial_states, list(non_sequences), return_updates=False)


def subtract_in_composite(t, w):
    inner_t, inner_w = t.type(), w.type()
    return OpFromGraph([inner_t, inner_w], [(inner_t - inner_t[0]) * inner_w])(t, w)


#: With w = 1, each expression equals `ELAPSED`, and its intermediate values require float64 precision.
EXPRESSIONS = {
    "product": lambda t, w: (t - t[0]) * w,
    "sum that rewrites could reassociate": lambda t, w: (t - t[0]) + w - 1,
    "input that is also narrowed": lambda t, w: (t - t.min()) * w + T.minimum(t * w, 0),
    "integers": lambda t, w: (t.astype("int64") / 2 + t[0].astype("int64") / -2) * 2 * w,
    "constant offset": lambda t, w: (t - SECONDS[0]) * w,
    "beyond the range of float32": lambda t, w: ((t - t[0]) * 1e60).reshape((-1,)) / (t[0] * (1e60 / SECONDS[0])) * w,
    "shared offset": lambda t, w: (t - nnlib.shared(SECONDS[0])) * w,
    "shared term": lambda t, w: ((t - t[0]) * w + nnlib.shared(SECONDS[0])) - t[0],
    "explicit cast": lambda t, w: t * w.astype("float64") - t[0] * w.astype("float64"),
    "explicit cast of data": lambda t, w: ((t - t[0]).astype("float32").astype("float64") + t[0]) * w - t[0],
    "before scan": lambda t, w: build_scan(lambda timestamp: timestamp * w, [t - t[0]]),
    "in scan": lambda t, w: build_scan(lambda timestamp, first, w: (timestamp - first) + w - 1, [t], None, [t[0], w]),
    "state of scan": lambda t, w: build_scan(
        lambda timestamp, last, h: [timestamp, h * w + (timestamp - last)], [t], [t[0], t[0] * 0]
    )[1],
    "narrow state of scan": lambda t, w: build_scan(
        lambda timestamp, h: h * 0.1 * (w - 1) + (timestamp - t[0]), [t], [t[0] * 0]
    ),
    "cast in scan": lambda t, w: (
        build_scan(lambda timestamp, h: h * 0 + timestamp * w.astype("float64"), [t], [t[0]]) - t[0]
    ),
    "composite": subtract_in_composite,
    "concatenate": lambda t, w: T.concatenate([t, w[None]])[:4] - t[0],
    "concatenate a constant": lambda t, w: T.concatenate([SECONDS, w[None]])[:4] - t[0],
    "concatenate integers": lambda t, w: T.concatenate([t.astype("int64"), w[None]])[:4] - t[0],
    "stack": lambda t, w: T.stack([t, T.full((4,), w)]).max(axis=0) - t[0],
    "set_subtensor": lambda t, w: T.concatenate([t, t])[4:].set(w)[:4] - t[0],
    "inc_subtensor": lambda t, w: T.concatenate([t, t])[[5, 6]].inc(w)[:4] - t[0],
    "block_diag": lambda t, w: T.linalg.block_diag(t[None], w[None, None])[0, :4] - t[0],
    "switch": lambda t, w: T.switch(t > 0, t, w) - t[0],
    "ifelse": lambda t, w: ifelse(w > 0, t, t * w) - t[0],
    "maximum": lambda t, w: T.maximum(t, w) - t[0],
    "state of scan that starts as a weight": lambda t, w: (
        build_scan(lambda timestamp, last: timestamp, [t], [t[0] * w]) - t[0]
    ),
    "cast of integers": lambda t, w: t.astype("int64").astype("float64") * w - t[0],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_float64_is_narrowed_only_when_combined_with_a_weight(name):
    t = T.dvector()
    actual = nnlib.function([t], EXPRESSIONS[name](t, nnlib.shared(1.0)))(SECONDS)
    np.testing.assert_allclose(actual, ELAPSED, atol=1e-5)


class OffsetCell(Cell):
    def advance(self, x, h, state):
        return (((x[0] + h[0]).astype("float64") + SECONDS[0]) * self.U[0, 0] - SECONDS[0] * self.U.astype("float64"),)


def test_a_cast_inside_a_cell_is_computed_in_float64():
    x, layer = T.ftensor3(), Recurrent(OffsetCell, 1, 1, W=[[1.0]], U=[[1.0]])
    actual = nnlib.function([x], layer(x))(ELAPSED.reshape(1, 4, 1))
    np.testing.assert_array_equal(actual.ravel(), ELAPSED.cumsum())


def test_the_gradient_through_scan_uses_the_float64_differences():
    t, w = T.dvector(), nnlib.shared(0.5)
    states = build_scan(lambda timestamp, h: h * w + (timestamp - t[0]), [t], [T.zeros((), "float64")])
    assert nnlib.function([t], T.grad(states[-1], w))(SECONDS) == pytest.approx(2 * 0.5 * ELAPSED[1] + ELAPSED[2])


def test_the_gradient_of_an_explicit_upcast_is_float64_despite_a_later_downcast():
    t, w = T.dvector(), nnlib.shared(1.0)
    w_float64 = w.astype("float64")
    cost = ((t * w_float64 - t[0] * w_float64).astype("float32") * w).sum()
    assert nnlib.function([t], T.grad(cost, w))(SECONDS) == 2 * ELAPSED.sum()


def test_an_explicit_cast_of_a_gradient_is_computed_in_float64():
    t, w = T.dvector(), nnlib.shared(0.5)
    gradient = T.grad(w**2, w).astype("float64")
    np.testing.assert_array_equal(nnlib.function([t], t * gradient)(SECONDS), SECONDS)


def test_weight_independent_float64_is_returned_and_stored_in_float64():
    t, x, weight, last = T.dvector(), T.fvector(), nnlib.shared(2.0), nnlib.shared(np.float64(0))
    outputs = [t + x, t * weight, T.constant(0.1)]
    shifted, scaled, constant = nnlib.function([t, x], outputs, updates={last: t[-1]})(SECONDS, np.ones(4))
    np.testing.assert_array_equal(shifted, SECONDS + 1, strict=True)
    np.testing.assert_array_equal(scaled, 2 * SECONDS.astype("float32"), strict=True)
    assert (last.get_value(), constant.item()) == (SECONDS[-1], 0.1)


@pytest.mark.parametrize("make_shared", [nnlib.shared, pytensor.shared])
def test_a_float64_accumulator_adds_float32_terms_in_float64(make_shared):
    x, weight, total = T.fvector(), nnlib.shared(1.0), make_shared(np.float64(0))
    values = np.full(5000, 0.1, "float32")
    nnlib.function([x], updates={total: total + (x * weight).sum()}).epoch(values, batch_size=1)
    assert total.get_value() == pytest.approx(values.sum(dtype="float64"), rel=1e-12)


def test_precision_float64_disables_narrowing(use_python_linker):
    x, layer = T.tensor3(), Sequential(GRU(3, 4), Dense(4, 2))
    X = draw_normal(2, 5, 3, dtype="float64")
    expected = pytensor.function([x], layer(x), mode=pytensor.Mode("py", None))(X)
    default, float64_output = (nnlib.function([x], layer(x), precision=name)(X) for name in (None, "float64"))
    np.testing.assert_allclose(float64_output, expected, rtol=1e-12, strict=True)
    np.testing.assert_allclose(default, expected.astype("float32"), atol=1e-6, strict=True)


def test_fit_evaluate_and_predict_take_float64_data_with_precision_float64():
    model = Sequential(lambda t: t - SECONDS[0], Dense(1, 1, W=[[1.0]]))
    X, Y, settings = SECONDS[:, None], ELAPSED[:, None], {"loss": huber, "precision": "float64"}
    assert nnlib.fit(model, X, Y, validation=(X, Y), **settings) == {"loss": [0], "val_loss": [0]}
    assert nnlib.evaluate(model, X, Y, **settings) == {"loss": 0}
    np.testing.assert_array_equal(nnlib.predict(model, X, precision="float64"), Y, strict=True)


def build_scan_cost(x, labels):
    layer, head = Dense(3, 3), Logistic(3, 2)
    states = build_scan(lambda row, h: T.tanh(row + layer(h)), [x.swapaxes(0, 1)], [T.zeros_like(x[:, 0])])
    return head.cost(states.swapaxes(0, 1), labels), [*layer.params, *head.params]


def build_model_cost(*layers):
    model = Sequential(*layers)
    return lambda x, labels: (model.cost(x, labels, T.neq(labels, 1)), model.params)


def build_binary_cost(x, labels):
    layer = Dense(3, 3)
    return binary_cross_entropy(layer(x), x), layer.params


def build_merging_cost(x, labels):
    layer, head = Dense(3, 3), Logistic(6, 2)
    hidden = T.switch(labels[..., None] > 0, T.maximum(layer(x / x.shape[0]), 0), -1e30)
    hidden = T.tanh(hidden).astype("float32")
    return head.cost(T.concatenate([x, hidden * 0.1], axis=-1), labels), [*layer.params, *head.params]


COSTS = {
    "merged with the input": lambda: build_merging_cost,
    "softmax": lambda: build_model_cost(Logistic(3, 2)),
    "dropout and fused loss": lambda: build_model_cost(Dropout(0.1), Logistic(3, 256)),
    "fused layers": lambda: build_model_cost(Conv1D(3, 4, 1), GRU(4, 4), MultiHeadAttention(4, 2), Logistic(4, 2)),
    "scan": lambda: build_scan_cost,
    "checked targets": lambda: build_binary_cost,
}


@pytest.mark.parametrize("name", COSTS)
def test_float64_inputs_to_float32_weights_compile_to_no_float64_array(name):
    x, labels, total = T.tensor3(), T.imatrix(), nnlib.shared(np.float64(0))
    cost, params = COSTS[name]()(x, labels)
    updates = (adadelta if name == "softmax" else sgd)(params, T.grad(cost, params)) | {total: total + cost}
    function = nnlib.function([x, labels], cost, updates=updates)
    values = [function.converters[0].convert_value(np.zeros((2, 5, 3))), np.zeros((2, 5), "int32")]
    with jax.enable_x64(True):
        program = function.specialize_program(function.storages, values).single_step.run
        text = program.lower(*function.collect_arguments(function.storages, values, [])).as_text()
    assert values[0].dtype == np.float32
    assert set(re.findall(r"(\d+)x(?=[\dx]*f64>)", text)) <= {"1"}
