from functools import cache, partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import compute_finite_differences, draw_normal, evaluate_graph

import nnlib
from nnlib.initializers import Normal
from nnlib.layers import GRU, LSTM, RNN, Cell, Dropout, LastStep, Recurrent, Sequential

X = draw_normal(3, 5, 4)


class PeepholeCell(Cell):
    """A user-defined cell with additional weights and a matmul in `advance`."""

    n_gates = 2
    n_states = 2

    def __init__(self, n_in, n_hidden, **weights):
        super().__init__(n_in, n_hidden, **weights)
        self.peephole = Normal(std=0.5)(n_hidden)
        self.mix = Normal(std=0.5)((n_hidden, n_hidden))

    def advance(self, x, h, state):
        gate = T.sigmoid(x[0] + h[0] + self.peephole * state[1])
        c = gate * state[1] + T.tanh(x[1] * h[1]) @ self.mix
        return T.tanh(c), c


LAYER_FACTORIES = {"RNN": RNN, "GRU": GRU, "LSTM": LSTM, "custom": partial(Recurrent, PeepholeCell)}


def build_layer(layer_name, n_hidden=3, **settings):
    layer = LAYER_FACTORIES[layer_name](4, n_hidden, **settings)
    for index, param in enumerate(layer.params):
        param.set_value(0.5 * draw_normal(*param.type.shape, seed=index))
    return layer


def draw_random_state(layer, batch):
    return [draw_normal(*component.shape, seed=50 + index) for index, component in enumerate(layer.zero_state(batch))]


def build_objective(outputs, state):
    return T.sin(outputs).sum() + sum((index + 1) * T.cos(component).sum() for index, component in enumerate(state))


@pytest.mark.parametrize("lengths", [None, [5, 1, 3]], ids=["full", "masked"])
@pytest.mark.parametrize("layer_name", ["RNN", "GRU", "LSTM"])
def test_outputs_states_and_gradients_match_pytorch(torch, layer_name, lengths):
    layer = build_layer(layer_name, n_layers=2, bidirectional=True)
    module = getattr(torch.nn, layer_name)(4, 3, 2, batch_first=True, bidirectional=True)
    for cell, (W, U, b, hidden_bias) in zip(layer.cells, module.all_weights, strict=True):
        W.data, U.data, b.data = (torch.tensor(weight.get_value().T) for weight in (cell.W, cell.U, cell.b))
        hidden_bias.data.zero_()
        if layer_name == "GRU":
            hidden_bias.data[6:] = torch.tensor(cell.b_candidate.get_value())
    torch_inputs = [torch.tensor(array, requires_grad=True) for array in (X, *draw_random_state(layer, 3))]
    x, *initial_state = torch_inputs
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_padded_sequence(x, lengths or [5] * 3, batch_first=True, enforce_sorted=False)
    outputs, state = module(packed, tuple(initial_state) if layer_name == "LSTM" else initial_state[0])
    outputs = rnn.pad_packed_sequence(outputs, batch_first=True)[0]
    state = state if layer_name == "LSTM" else [state]
    (outputs.sin().sum() + sum((index + 1) * component.cos().sum() for index, component in enumerate(state))).backward()
    torch_results = [outputs, *state, *(tensor.grad for tensor in torch_inputs)]
    for W, U, b, hidden_bias in module.all_weights:
        torch_results += [W.grad.T, U.grad.T, b.grad, *([hidden_bias.grad[6:]] if layer_name == "GRU" else [])]

    x, *initial_state = inputs = [T.tensor3() for _ in torch_inputs]
    outputs, state = layer.unroll(x, initial_state, lengths and np.arange(5) < np.array(lengths)[:, None])
    f = nnlib.function(inputs, [outputs, *state, *T.grad(build_objective(outputs, state), inputs + layer.params)])
    for actual, expected in zip(f(X, *draw_random_state(layer, 3)), torch_results, strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5)


@pytest.mark.parametrize("layer_name", LAYER_FACTORIES)
def test_gradients_match_finite_differences_with_masks_and_dropout(layer_name):
    layer = build_layer(layer_name, 2, n_layers=2, dropout=0.2, variational_dropout=0.2, weight_dropout=0.2)
    for cell in layer.cells:
        for name, weight in cell.variables().items():
            setattr(cell, name, nnlib.shared(weight.get_value().astype("float64")))
    x, *initial_state = (nnlib.shared(array.astype("float64")) for array in (X[:2, :3], *draw_random_state(layer, 2)))
    cost = build_objective(*layer.unroll(x, initial_state, [[1, 0, 1], [1, 1, 1]]))
    wrt = [x, *initial_state, *layer.params]
    f = nnlib.function([], [cost, *T.grad(cost, wrt)], training=True)

    def evaluate_objective(variable, point):
        variable.set_value(point)
        nnlib.seed(0)
        return f()

    for index, variable in enumerate(wrt, 1):
        point = variable.get_value()
        expected = compute_finite_differences(lambda perturbed: evaluate_objective(variable, perturbed)[0], point)  # noqa: B023
        np.testing.assert_allclose(evaluate_objective(variable, point)[index], expected, atol=1e-7)


@cache
def compile_masked_unroll(layer_name):
    layer = build_layer(layer_name, bidirectional=True)
    x = T.tensor3()
    mask = T.matrix()
    outputs, state = layer.unroll(x, None, mask)
    cost = build_objective(outputs, state)
    return nnlib.function([x, mask], [outputs, cost, *state, *T.grad(cost, layer.params)])


@pytest.mark.parametrize("layer_name", LAYER_FACTORIES)
@given(st.permutations(range(10)))
def test_results_are_invariant_to_masked_steps(layer_name, positions):
    mask = np.isin(np.arange(10), positions[:5])
    padded = np.full((3, 10, 4), np.nan)
    padded[:, mask] = X
    (outputs, *other_results) = compile_masked_unroll(layer_name)(padded, [mask] * 3)
    (reference, *expected_results) = compile_masked_unroll(layer_name)(X, np.ones((3, 5)))
    np.testing.assert_allclose(outputs[:, mask], reference, atol=1e-6)
    assert not outputs[:, ~mask].any()
    for actual, expected in zip(other_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("steps", [0, 5], ids=["no steps", "all padding"])
def test_empty_sequences_preserve_the_state_and_have_zero_gradients(steps):
    layer = build_layer("LSTM", n_layers=2)
    x = T.tensor3()
    mask = T.matrix()
    outputs, state = layer.unroll(x, draw_random_state(layer, 3), mask)
    f = nnlib.function([x, mask], [*state, outputs, *T.grad(build_objective(outputs, state), layer.params)])
    h, c, *zeros = f(X[:, :steps], np.zeros((3, steps)))
    np.testing.assert_array_equal([h, c], draw_random_state(layer, 3))
    assert zeros[0].shape == (3, steps, 3)
    assert not any(array.any() for array in zeros)


@pytest.mark.parametrize(("layer_name", "n_hidden"), [("RNN", 3), ("GRU", 1), ("LSTM", 1), ("custom", 3)])
def test_repeated_step_matches_unroll(layer_name, n_hidden):
    model = Sequential(build_layer(layer_name, n_hidden, n_layers=2), T.sin, RNN(n_hidden, 2))
    x = T.matrix()
    outputs, final_state = model.unroll(X)
    outputs, *final_state = evaluate_graph([outputs, *final_state])
    state_inputs = [T.tensor3() for _ in final_state]
    state = model.zero_state(1)
    output, next_state = model.step(x, state_inputs)
    step = nnlib.function([x, *state_inputs], [output, *next_state])
    for time in range(5):
        output, *state = step(X[1:2, time], *state)
        np.testing.assert_allclose(output, outputs[1:2, time], atol=1e-6)
    for actual, expected in zip(state, final_state, strict=True):
        np.testing.assert_allclose(actual, expected[:, 1:2], atol=1e-6)
    np.testing.assert_allclose(nnlib.predict(model, X[1:2]), outputs[1:2], atol=1e-6)


def test_gradient_for_large_inputs_matches_pytensor_scan():
    """The runtime reuses a loop's input buffers for its outputs if they exceed 4 MB."""
    for layer in (GRU(4, 32), LSTM(4, 32)):
        x = T.as_tensor(draw_normal(300, 40, 4))
        (cell,) = layer.cells
        initial_state = [component[0] for component in layer.zero_state(300)]
        scanned = pytensor.scan(
            lambda x, *state, cell=cell: cell.step(x, state), [x.swapaxes(0, 1)], initial_state, return_updates=False
        )
        reference = (scanned[0] if len(initial_state) > 1 else scanned).swapaxes(0, 1)
        fused, reference = (
            evaluate_graph(T.grad(T.sin(outputs + 1).mean(), layer.params)) for outputs in (layer(x), reference)
        )
        for actual, expected in zip(fused, reference, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_layers_of_equal_shape_are_independent_in_one_function():
    first = LSTM(4, 4, 2)
    second = LSTM(4, 4, 2)
    assert len({param.get_value().tobytes() for param in (*first.params, *second.params) if param.ndim == 2}) == 8
    outputs = [[layer(X), T.grad(layer(X).sum(), layer.cells[0].U)] for layer in (first, second)]
    for actual, expected in zip(
        evaluate_graph(outputs[0] + outputs[1]), evaluate_graph(outputs[0]) + evaluate_graph(outputs[1]), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.usefixtures("use_python_linker")
def test_pytensor_function_matches_outputs_and_gradients():
    layer = build_layer("LSTM")
    x = T.tensor3()
    outputs, state = layer.unroll(x, None, np.arange(5) < [[5], [2], [0]])
    results = [outputs, *T.grad(build_objective(outputs, state), layer.params)]
    for expected, actual in zip(pytensor.function([x], results)(X), nnlib.function([x], results)(X), strict=True):
        np.testing.assert_allclose(expected, actual, atol=1e-5)


def test_second_order_gradient_matches_finite_differences():
    layer = build_layer("LSTM", 2)
    x = nnlib.shared(X[:1, :3].astype("float64"))
    squared_norm = (T.grad(layer(x).sum(), x) ** 2).sum()
    f = nnlib.function([], [squared_norm, T.grad(squared_norm, x)])
    point = x.get_value()
    np.testing.assert_allclose(
        f()[1], compute_finite_differences(lambda perturbed: x.set_value(perturbed) or f()[0], point), atol=1e-7
    )


def test_forget_bias_initializes_only_the_forget_gate():
    assert LSTM(4, 2, forget_bias=3).cells[0].b.get_value().tolist() == [0, 0, 3, 3, 0, 0, 0, 0]


def test_forget_bias_is_ignored_for_an_explicit_bias():
    assert not LSTM(4, 2, b=np.zeros(8)).cells[0].b.get_value().any()


@pytest.mark.parametrize("setting", ["dropout", "variational_dropout", "weight_dropout"])
def test_dropout_applies_only_in_training(setting):
    output = build_layer("GRU", n_layers=2, **{setting: 0.5})(X)
    np.testing.assert_allclose(evaluate_graph(output), evaluate_graph(build_layer("GRU", n_layers=2)(X)), atol=1e-6)
    assert not np.allclose(evaluate_graph(output, training=True), evaluate_graph(output))


def test_variational_dropout_uses_one_mask_per_sequence():
    identity = RNN(50, 50, W=np.eye(50), U=np.zeros((50, 50)), activation="relu", variational_dropout=0.5)
    for layer in (identity, Dropout(0.5, variational=True)):
        outputs = evaluate_graph(layer(np.ones((2, 6, 50), "float32")), training=True)
        assert (outputs == outputs[:, :1]).all()
        assert (outputs[0] != outputs[1]).any()


def test_last_step_returns_the_final_states():
    layer = build_layer("GRU", bidirectional=True)
    mask = [[0, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]
    outputs, (h,) = layer.unroll(X, None, mask)
    outputs, h, last, bidirectional_last = evaluate_graph(
        [outputs, h, *(LastStep(bidirectional)(outputs, mask) for bidirectional in (False, True))]
    )
    np.testing.assert_array_equal(last, outputs[[0, 1, 2], [2, 4, 0]])
    np.testing.assert_allclose(bidirectional_last, np.hstack(h), atol=1e-7)


def test_custom_cell_round_trips_through_save_and_load(tmp_path):
    nnlib.save(model := build_layer("custom", n_layers=2), tmp_path / "model")
    np.testing.assert_array_equal(
        *(nnlib.predict(m, X) for m in (model, nnlib.load(tmp_path / "model", [PeepholeCell])))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nnlib.predict(LSTM(5, 3), X), r"LSTM\(n_in=5, n_hidden=3.*\(batch, time, 5\).*\(3, 5, 4\)"),
        (lambda: nnlib.predict(LSTM(4, 3), X[0]), r"\(batch, time, 4\).*\(5, 4\)"),
        (lambda: nnlib.predict(LSTM(4, 3), X, mask=np.ones((3, 4))), r"mask of shape \(3, 4\)"),
        (lambda: evaluate_graph(LSTM(4, 3).unroll(X, LSTM(4, 3).zero_state(1))[0]), r"\(1, 1, 3\).*\(3, 5, 4\)"),
        (lambda: GRU(4, 3, bidirectional=True).step(X[:, 0]), "bidirectional"),
        (lambda: LastStep()(Dropout(0.5)(GRU(4, 3, bidirectional=True)(X))), r"LastStep\(bidirectional=True\)"),
        (lambda: RNN(3, 3, 2, U=np.eye(3)), "all 2 cells"),
        (lambda: GRU(4, 3, 0), "n_layers"),
    ],
)
def test_invalid_usage_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_state_with_the_wrong_length_raises():
    with pytest.raises(TypeError, match="tuple of 2"):
        LSTM(4, 3).unroll(X, GRU(4, 3).zero_state(3))


def test_unknown_keyword_argument_raises():
    with pytest.raises(TypeError, match="drop"):
        GRU(4, 3, drop=0.1)
