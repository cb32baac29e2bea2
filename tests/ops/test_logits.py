"""Tests that costs and metrics distinguish logits from probabilities, with NumPy and PyTorch as references."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import graph_replace
from scipy.special import expit, softmax
from support import compute_log_softmax, draw_normal, evaluate_graph

import nnlib
from nnlib import layers
from nnlib.costs import binary_cross_entropy, logit_variance_penalty, softmax_cross_entropy
from nnlib.layers import Dense, LastStep, Logistic, Sequential
from nnlib.metrics import accuracy, perplexity
from nnlib.ops.logits import SIGMOID, SOFTMAX, resolve_scores
from nnlib.text import LanguageModel, Vocabulary

LOGITS = draw_normal(2, 3, 4)
MASK = np.array([[1, 1, 0], [1, 0, 0]], bool)
LABELS = np.array([[0, 3, 1], [2, 2, 0]])

# Each function takes an array module `xp` (NumPy or PyTensor) and an array `p`.
SELECTIONS = [
    lambda xp, p: p[:, -1].astype("float64").copy(),
    lambda xp, p: p.swapaxes(0, 1)[[2, 0]].reshape((-1, 4)),
    lambda xp, p: xp.concatenate([p, p[..., ::-1]], axis=1),
    lambda xp, p: xp.where(MASK[..., None], p, p[::-1]),
    lambda xp, p: xp.repeat(xp.stack([p, p])[..., [1, 0, 3, 2]], 2, axis=0),
]


@pytest.mark.parametrize("select", SELECTIONS)
def test_logits_are_recovered_through_selections(select):
    logits = 300 * LOGITS  # most probabilities round to 0 or 1
    x, selected = nnlib.shared(logits), select(np, logits)
    labels = np.zeros(selected.shape[:-1], int)

    actual = evaluate_graph(
        [
            softmax_cross_entropy(select(T, layers.softmax(x)), labels),
            binary_cross_entropy(select(T, T.sigmoid(x)), np.zeros(selected.shape)),
        ]
    )

    assert actual == pytest.approx(
        [-compute_log_softmax(selected)[..., 0].mean(), np.logaddexp(0, selected).mean()], rel=1e-5
    )


def test_a_softmax_over_another_axis_is_recovered_once_that_axis_is_last():
    probabilities = T.special.softmax(nnlib.shared(LOGITS.swapaxes(1, 2)), axis=1)

    actual = evaluate_graph(softmax_cross_entropy(probabilities.swapaxes(1, 2), np.zeros((2, 3), int)))

    assert actual == pytest.approx(-compute_log_softmax(LOGITS)[..., 0].mean())


@pytest.mark.parametrize(
    "select",
    [
        lambda x: layers.softmax(x)[..., :2],
        lambda x: layers.softmax(x).reshape((2, 12)),
        lambda x: T.special.softmax(x, axis=0),
    ],
    ids=["some classes", "several distributions", "another axis"],
)
def test_a_selection_that_is_not_a_distribution_raises(select):
    probabilities = select(nnlib.shared(LOGITS))
    with pytest.raises(ValueError, match=r"sums to .*from_logits=False"):
        evaluate_graph(softmax_cross_entropy(probabilities, np.zeros(probabilities.type.shape[:-1], int)))


def test_last_step_of_a_softmax_has_the_loss_and_gradient_of_its_logits():
    x, last = nnlib.shared(300 * LOGITS), ([0, 1], [1, 0])
    cost = softmax_cross_entropy(LastStep()(layers.softmax(x), MASK), [0, 1])
    expected_gradient = np.zeros(LOGITS.shape)
    expected_gradient[last] = (softmax(300 * LOGITS[last], axis=1) - np.eye(2, 4)) / 2

    loss, gradient = evaluate_graph([cost, T.grad(cost, x)])

    assert loss == pytest.approx(-compute_log_softmax(300 * LOGITS[last]).trace() / 2)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)


def test_a_masked_sigmoid_is_zero_at_padding_without_a_loss_mask():
    model = Sequential(Dense(4, 1, "sigmoid", W=np.ones((4, 1))), layers.Flatten())
    cost = binary_cross_entropy(model(LOGITS, MASK), MASK)

    loss, gradient = evaluate_graph([cost, T.grad(cost, model[0].b)])

    logits = LOGITS.sum(axis=-1)[MASK]
    assert [loss, *gradient] == pytest.approx([-np.log(expit(logits)).sum() / 6, (expit(logits) - 1).sum() / 6])


def scan_steps(step, x):
    return pytensor.scan(step, [x], return_updates=False)


INDIRECT_SCORE_BUILDERS = {
    "clip": lambda f, x: T.clip(f(x), 1e-7, 1 - 1e-7),
    "epsilon": lambda f, x: f(x) + 1e-8,
    "complement": lambda f, x: 1 - f(x),
    "ensemble": lambda f, x: (f(x) + f(2 * x)) / 2,
    "geometric mean": lambda f, x: T.exp((T.log(f(x)) + T.log(f(2 * x))) / 2),
    "mixture": lambda f, x: layers.softmax(x).mT @ f(x),
    "learned mixture": lambda f, x: f(x) * nnlib.shared([0.5]) + f(-x) * nnlib.shared([0.5]),
    "float mask": lambda f, x: f(x) * T.ftensor3(),
    "sum of classes": lambda f, x: f(x) @ np.eye(4, 2),
    "joined with logits": lambda f, x: T.concatenate([f(x), x]),
    "dropout": lambda f, x: layers.Dropout(0.5)(f(x)),
    "global pooling": lambda f, x: layers.GlobalAveragePool()(f(x)),
    "window pooling": lambda f, x: layers.MaxPool1D()(f(x)),
    "inside scan": lambda f, x: scan_steps(f, x),
    "through scan": lambda f, x: scan_steps(lambda p: p + 0, f(x)),
    "scan state": lambda f, x: pytensor.scan(lambda z, p: (f(z), p + 0), [x], [x[0], None], return_updates=False)[1],
    "recurrent layer": lambda f, x: layers.RNN(4, 4, activation=f)(x),
    "written softmax": lambda f, x: T.exp(x) / T.exp(x).sum(axis=-1, keepdims=True),
    "written sigmoid": lambda f, x: 1 / (1 + T.exp(-x)),
}


@pytest.mark.parametrize("build_scores", INDIRECT_SCORE_BUILDERS.values(), ids=INDIRECT_SCORE_BUILDERS)
@pytest.mark.parametrize(
    ("cost", "activation"), [(softmax_cross_entropy, layers.softmax), (binary_cross_entropy, T.sigmoid)]
)
def test_transformed_probabilities_raise(build_scores, cost, activation):
    scores = build_scores(activation, Dense(4, 4)(T.ftensor3()))
    with pytest.raises(ValueError, match="from_logits=False"):
        cost(scores, scores.type())


@pytest.mark.parametrize(
    ("cost", "activation"), [(softmax_cross_entropy, T.sigmoid), (binary_cross_entropy, layers.softmax)]
)
def test_a_mismatched_activation_raises(cost, activation):
    with pytest.raises(ValueError, match="from_logits=False"):
        cost(activation(T.matrix()), T.matrix())


class Projection(layers.Layer):
    def __init__(self, W):
        self.W = nnlib.shared(np.float32(W))

    def apply(self, x, mask=None):
        return x @ self.W


def build_highway(x):
    gate = Dense(4, 4, "sigmoid")(x)
    return gate * Dense(4, 4, "relu")(x) + (1 - gate) * x


def normalize_rows(x):
    return x / x.sum(axis=-1, keepdims=True)


def stack_models(x):
    return T.stack([layers.softmax(x), layers.softmax(2 * x)], axis=-1)


AMBIGUOUS_SCORES = {
    "shared mixture": lambda x: T.dot(stack_models(x), nnlib.shared([0.5, 0.5])),
    "tensordot": lambda x: T.tensordot(nnlib.shared([0.5, 0.5]), stack_models(x), [[0], [3]]),
    "einsum": lambda x: T.einsum("bti,io->bto", T.sigmoid(x), nnlib.shared(np.ones((4, 4)))),
    "shared transition matrix": lambda x: layers.softmax(x) @ nnlib.shared(np.eye(4)),
    "registered transition matrix": lambda x: Projection(np.eye(4))(layers.softmax(x)),
    "ordinal differences": lambda x: T.sigmoid(x) @ (np.eye(4) - np.eye(4, k=-1)),
    "unregistered projection": lambda x: (
        T.dot(T.sigmoid(x), pytensor.shared(draw_normal(4, 4))) + nnlib.shared(draw_normal(4))
    ),
    "times scores": lambda x: layers.softmax(x) * Dense(4, 4)(x),
    "plus scores": lambda x: T.sigmoid(x) + 0.01 * Dense(4, 4)(x),
    "plus a parameter": lambda x: layers.softmax(x) + Dense(4, 4).b,
    "mixture by scores": lambda x: (stack_models(x) * Dense(4, 2, "relu")(x)[:, :, None]).sum(axis=-1),
    "product with scores": lambda x: (stack_models(x) @ Dense(4, 2, "relu")(x)[..., None])[..., 0],
    "highway": build_highway,
    "tanh": lambda x: (T.tanh(x / 2) + 1) / 2,
    "softplus": lambda x: T.exp(-T.softplus(-x)),
    "logaddexp": lambda x: T.exp(x - T.logaddexp(0, x)),
    "probit": lambda x: 0.5 * T.erfc(-x),
    "hard sigmoid": lambda x: T.clip(0.2 * x + 0.5, 0, 1),
    "softsign": lambda x: 0.5 + 0.5 * x / (1 + abs(x)),
    "complementary log-log": lambda x: -T.expm1(-T.exp(x)),
    "normalised softplus": lambda x: normalize_rows(T.softplus(x)),
    "normalised power": lambda x: normalize_rows(2 ** (x - x.max(axis=-1, keepdims=True))),
    "mean of tanh": lambda x: ((T.tanh(x) + 1) / 2).mean(axis=1),
    "pooled tanh": lambda x: (layers.GlobalAveragePool()(T.tanh(x)) + 1) / 2,
    "recurrent tanh": lambda x: (layers.RNN(4, 4)(x) + 1) / 2,
    "small probabilities": lambda x: 0.01 * (T.tanh(x) + 1),
}


@pytest.mark.parametrize("build_scores", AMBIGUOUS_SCORES.values(), ids=AMBIGUOUS_SCORES)
def test_scores_that_may_be_probabilities_raise(build_scores):
    scores = build_scores(Dense(4, 4)(T.ftensor3()))
    with pytest.raises(ValueError, match="from_logits=False"):
        softmax_cross_entropy(scores, scores.type())


def build_cost_in_scan(scores):
    return scan_steps(lambda step: binary_cross_entropy(step, T.ones_like(step)), scores).mean()


# Each function evaluates `cost` with its input `x` replaced by `scores`.
REPLACEMENTS = {
    "givens": lambda cost, x, scores: evaluate_graph(cost, givens={x: scores}),
    "graph_replace": lambda cost, x, scores: evaluate_graph(graph_replace(cost, {x: scores})),
    "scan": lambda cost, x, scores: evaluate_graph(build_cost_in_scan(scores)),
    "givens into scan": lambda cost, x, scores: evaluate_graph(build_cost_in_scan(x), givens={x: scores}),
    "OpFromGraph": lambda cost, x, scores: evaluate_graph(OpFromGraph([x], [cost])(scores)),
}


@pytest.mark.parametrize("evaluate", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_probabilities_that_replace_inferred_logits_raise(evaluate):
    x, logits = T.ftensor3(), pytensor.shared(LOGITS)
    cost = binary_cross_entropy(x, T.ones_like(x))

    assert evaluate(cost, x, 2 * logits) == pytest.approx(-np.log(expit(2 * LOGITS)).mean(), rel=1e-5)
    with pytest.raises(ValueError, match="from_logits=False"):
        evaluate(cost, x, T.sigmoid(logits))


VALID_LOGITS = {
    "hidden sigmoid": lambda x: Dense(4, 4)(Dense(4, 4, "sigmoid")(x)),
    "non-negative Dense": lambda x: Dense(4, 4, W=np.eye(4))(T.sigmoid(x)),
    "registered projection": lambda x: Projection(draw_normal(4, 4))(T.sigmoid(x)),
    "registered zeros": lambda x: Projection(np.zeros((4, 4)))(T.sigmoid(x)),
    "unregistered projection of tanh": lambda x: T.dot(T.tanh(x), pytensor.shared(np.ones((4, 4)))),
    "written attention": lambda x: layers.Dropout(0.1)(layers.softmax(x @ x.mT)) @ Dense(4, 4)(x),
    "bounded temperature": lambda x: Dense(4, 4)(x) / T.sigmoid(nnlib.shared(0.0)),
    "soft cap": lambda x: 30 * T.tanh(x / 30),
    "gelu": layers.gelu,
    "tanh gelu": layers.gelu_tanh,
    "sigmoid gelu": lambda x: x * T.sigmoid(1.702 * x),
    "mish": lambda x: x * T.tanh(T.softplus(x)),
    "cosine": lambda x: x / T.sqrt((x**2).sum(axis=-1, keepdims=True)),
    "log-odds": lambda x: T.log(T.sigmoid(x).mean(axis=1)) - T.log1p(-T.sigmoid(x).mean(axis=1)),
    "convolution": lambda x: layers.GlobalMaxPool()(layers.Conv1D(4, 4, 1)(T.sigmoid(x))),
    "normalisation": lambda x: layers.BatchNorm(4)(T.sigmoid(x)),
    "projection in scan": lambda x: scan_steps(Dense(4, 4), T.sigmoid(x)),
    "LSTM": lambda x: LastStep()(layers.LSTM(4, 4)(x)),
    "GRU": lambda x: layers.GRU(4, 4)(x),
    "attention": lambda x: layers.TransformerBlock(4, 2)(x),
    "silu": layers.silu,
    "projected highway": lambda x: Dense(4, 4)(build_highway(x)),
    "mixture of logits": lambda x: (layers.softmax(x)[..., None] * Dense(4, 4)(x)[:, :, None]).sum(axis=2),
    "logarithm": lambda x: T.log(layers.softmax(x).mean(axis=1) + 1e-8),
    "temperature": lambda x: x / T.exp(nnlib.shared(0.0)),
    "condition": lambda x: T.switch(T.sigmoid(x) > 0.5, x, T.zeros_like(T.sigmoid(x))),
}


@pytest.mark.parametrize("build_logits", VALID_LOGITS.values(), ids=VALID_LOGITS)
def test_scores_after_a_hidden_activation_are_inferred_as_logits(build_logits):
    logits = build_logits(T.ftensor3())
    for activation in (SOFTMAX, SIGMOID):
        probabilities, copy = resolve_scores(logits, None, activation)
        assert probabilities is None
        assert copy.owner.inputs == [logits]


def test_from_logits_false_matches_the_reference_loss_and_gradient():
    probabilities = nnlib.shared([[0.25, 0.75, 0.0], [0.0, 1.0, 0.0], [np.nan] * 3])
    mask, targets = [1, 1, 0], np.eye(3)[[0, 1, 2]]
    costs = [
        softmax_cross_entropy(probabilities, [0, 1, 2], mask, from_logits=False),
        softmax_cross_entropy(probabilities, targets, mask, from_logits=False),
        binary_cross_entropy(probabilities, targets, mask, from_logits=False),
    ]

    *losses, gradient = evaluate_graph([*costs, T.grad(costs[0], probabilities)])

    assert losses == pytest.approx([np.log(4) / 2, np.log(4) / 2, np.log(16) / 6])
    np.testing.assert_allclose(gradient, [[-2, 0, 0], [0, -0.5, 0], [0, 0, 0]])


def test_explicit_from_logits_disables_inference():
    probabilities = layers.softmax(nnlib.shared(LOGITS))

    actual = evaluate_graph(
        [
            softmax_cross_entropy(probabilities, np.zeros((2, 3), int), from_logits=True),
            logit_variance_penalty(probabilities * 1, from_logits=False),
        ]
    )

    expected = [-compute_log_softmax(softmax(LOGITS, axis=-1))[..., 0].mean(), 10 / (1 + LOGITS.var(axis=-1).mean())]
    assert actual == pytest.approx(expected, rel=1e-5)


def test_logits_passed_as_probabilities_raise():
    with pytest.raises(ValueError, match=r"from_logits=False.*-2\.0"):
        evaluate_graph(softmax_cross_entropy([[-2.0, 0.5]], [0], from_logits=False))


def test_evaluate_averages_the_metrics_of_probabilities_over_batches():
    model = Sequential(Logistic(4, 4, W=np.eye(4)), layers.GlobalAveragePool())
    loss, metric = (partial(function, from_logits=False) for function in (softmax_cross_entropy, perplexity))
    probabilities = softmax(LOGITS, axis=-1).mean(axis=1)
    expected_loss = -np.log(probabilities[:, 1]).mean()
    expected_accuracy = (probabilities.argmax(axis=1) == 1).mean()

    actual = nnlib.evaluate(model, LOGITS, [1, 1], loss=loss, metrics=[metric], batch_size=1)

    expected = {"loss": expected_loss, "accuracy": expected_accuracy, "perplexity": np.exp(expected_loss)}
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"class_weights": np.float32([1, 2, 0.5, 3])}])
def test_soft_targets_match_pytorch(torch, options):
    logits, targets = nnlib.shared(LOGITS), softmax(draw_normal(2, 3, 4, seed=1), axis=-1)
    cost = softmax_cross_entropy(logits, np.where(MASK[..., None], targets, np.nan), MASK, **options)
    torch_logits = torch.tensor(LOGITS, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        torch_logits[MASK],
        torch.tensor(targets[MASK]),
        torch.tensor(options.get("class_weights", np.ones(4, "float32"))),
        label_smoothing=options.get("label_smoothing", 0),
    )
    expected.backward()

    loss, gradient = evaluate_graph([cost, T.grad(cost, logits)])

    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, torch_logits.grad, atol=1e-6)


def test_one_hot_targets_match_class_ids():
    model = Logistic(4, 4, W=np.eye(4))
    expected_loss = -(compute_log_softmax(LOGITS) * np.eye(4)[LABELS]).sum(axis=-1)[MASK].mean()

    actual = nnlib.evaluate(model, LOGITS, np.eye(4)[LABELS], mask=MASK)

    assert actual == pytest.approx({"loss": expected_loss, "accuracy": (LOGITS.argmax(-1) == LABELS)[MASK].mean()})


@pytest.mark.parametrize(
    ("targets", "message"),
    [([[1.0, 1.0]], "sums to 2.0"), ([[1.5, -0.5]], "one is -0.5"), ([[1]], r"\(1, 1\).*\(1, 2\)")],
)
def test_invalid_soft_targets_raise(targets, message):
    with pytest.raises(ValueError, match=message):
        evaluate_graph(accuracy([[0.0, 1.0]], targets))


@pytest.mark.parametrize("transform", [lambda p: p + 1e-12, lambda p: p @ nnlib.shared(np.eye(3, dtype="float32"))])
def test_a_language_model_samples_from_probabilities_that_are_not_a_softmax(transform):
    model = LanguageModel(Vocabulary("ab"), dim=2, recurrent=layers.RNN)
    model[-1].b.set_value([0, 50, 0])
    model.layers.append(transform)

    assert model.generate("a", 30) == "a" * 30


def test_a_transition_matrix_with_a_negative_element_is_not_inferred_as_logits():
    class Transition(nnlib.layers.Layer):
        def __init__(self):
            self.Q = nnlib.shared([[1.001, -0.001], [0.0, 1.0]])

        def apply(self, x, mask=None):
            return x @ self.Q

    output = Transition()(nnlib.layers.softmax(T.fmatrix()))

    with pytest.raises(ValueError, match="from_logits"):
        nnlib.costs.softmax_cross_entropy(output, T.ivector())


def test_scores_are_inferred_as_logits_after_an_adversarial_sign_step():
    x = T.fmatrix()
    cost = nnlib.costs.softmax_cross_entropy(x @ nnlib.shared(np.eye(2, dtype="float32")), [0])
    adversarial_cost = pytensor.graph.graph_replace(cost, {x: x + T.sign(T.grad(cost, x))})

    actual = nnlib.function([x], adversarial_cost)([[0.0, 0.0]])

    assert actual == pytest.approx(np.log1p(np.exp(2)))
