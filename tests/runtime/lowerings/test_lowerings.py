"""Tests that compare `nnlib.function` with PyTensor's Python implementation of each operation."""

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from differential import Inputs, apply_in_composite, assert_same_array, build_scan, run_reference
from pytensor.conditional import IfElse
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from support import draw_normal

import nnlib
from nnlib.ops.random import RandomBits

pytestmark = pytest.mark.optimized

ifelse = IfElse(1)
X = draw_normal(5, 4, dtype="float64")
IDS = np.array([0, 3, 3, -1, 1])


GRAPHS = {
    "computed reshape": lambda x, i: x.reshape((x.shape[0] * x.shape[1] // 2, 2)),
    "computed arange": lambda x, i: x.ravel() * T.arange(x.shape[0] * x.shape[1]),
    "arange with steps": lambda x, i: x.sum() * T.arange(x.shape[0] * 2, -1, -3),
    "float shape arithmetic": lambda x, i: x[: T.ceil(x.shape[0] / 2).astype("int64")],
    "mean and variance": lambda x, i: x / x.shape[0] + x.var(axis=0) + x.mean(),
    "log-likelihood": lambda x, i: T.log(T.special.softmax(x, axis=1))[T.arange(x.shape[0]), i],
    "slices": lambda x, i: x[::-1, 1:3] + x[i[1], None, ::2],
    "gather": lambda x, i: x[i] * x[:, i[:4]],
    "set and increment": lambda x, i: x[i].inc(x**2)[1:3].set(x[0])[i[0], 2].inc(1),
    "boolean sum": lambda x, i: x + T.switch(x > 0, x, 0).sum(),
    "join and split": lambda x, i: T.concatenate(T.split(x, [1, x.shape[1] - 1], n_splits=2, axis=1)[::-1], axis=1),
    "tile and repeat": lambda x, i: T.tile(x, (2, 1)) * T.repeat(x, 2, axis=0),
    "eye and triangle": lambda x, i: T.tril(x @ x.T + T.eye(x.shape[0])),
    "reductions": lambda x, i: x.max(axis=0) * x.min() + x.argmax(axis=0) + x.cumsum(axis=0)[-2],
    "sort": lambda x, i: T.sort(x, axis=0),
    "integers and floats": lambda x, i: x[:, 0] * (i // 2 + i % 3 + i / 7 + (i > 0) + T.exp(i)),
    "special functions": lambda x, i: T.erf(x) + T.gammaln(x**2 + 1) + T.softplus(x) + T.clip(x, -1, 1) ** 3,
    "batched product": lambda x, i: T.stack([x, 2 * x]) @ T.stack([x.T, x.T]),
    "vector products": lambda x, i: T.outer(x @ x[0], x[:, 0] @ x) + x[0] @ x[1],
    "narrow products": lambda x, i: T.tanh(T.tile(x, (4, 5)).T @ T.tile(x, (4, 1))).sum(axis=0),
    "einsum": lambda x, i: T.einsum("ij,kj->ik", x, x),
    "linear algebra": lambda x, i: T.linalg.solve(T.linalg.cholesky(x.T @ x + T.eye(4)), x[0]),
    "pad": lambda x, i: T.pad(x, 1),
    "ifelse": lambda x, i: ifelse(x.sum() > 0, x * 2, x**2) + ifelse(x.shape[0] > 2, x, -x),
    "composite": lambda x, i: apply_in_composite(lambda y: y.reshape((y.size // 2, 2)).sum(axis=0), x),
    "scan": lambda x, i: build_scan(lambda row, h, W: T.tanh(h @ W + row), [x], [x[0]], [x[:4]]),
    "scan, last state": lambda x, i: build_scan(lambda row, h: T.sin(h) * row, [x], [x[0]])[-1],
    "scan backwards": lambda x, i: build_scan(lambda r, h: [h * r, h.sum()], [x], [x[0], None], go_backwards=True)[1],
    "scan with taps": lambda x, i: build_scan(
        lambda a, b: a * T.sin(b), [], [{"initial": x[:3], "taps": [-3, -1]}], n_steps=6
    ),
    "scan over taps": lambda x, i: build_scan(lambda a, b: a * b, [{"input": x, "taps": [-1, 1]}]),
    "scan, truncated": lambda x, i: build_scan(lambda row, h: T.sin(h) * row, [x], [x[0]], truncate_gradient=2)[-1],
    "scan with shapes": lambda x, i: build_scan(lambda r, j: r.reshape((r.size // 2, 2))[:, 0] * x[j, 0], [x, i]),
    "nested scan": lambda x, i: build_scan(lambda row: build_scan(lambda v, s: T.sin(s) + v, [row], [row[0]]), [x]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values_and_gradients_match_pytensor(name):
    x = T.matrix()
    i = T.lvector()
    y = GRAPHS[name](x, i)
    outputs = [y, T.grad(T.sin(y).sum(), x)]
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        references = pytensor.function([x, i], outputs, mode="FAST_COMPILE", on_unused_input="ignore")(X, IDS)

    results = nnlib.function([x, i], outputs)(X, IDS)

    for actual, expected in zip(results, references, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def test_log_softmax_and_log_sigmoid_are_numerically_stable():
    z = T.fmatrix()
    cost = -T.log(T.special.softmax(z, axis=1))[T.arange(z.shape[0]), [1]].mean() - T.log(T.sigmoid(-z[0, 0]))

    loss, gradient = nnlib.function([z], [cost, T.grad(cost, z)])([[1000, 0]])

    assert (loss, gradient.tolist()) == (2000, [[2, -1]])


def test_the_reciprocal_of_a_shape_is_floating_point_in_every_function():
    x = T.matrix()
    for factor in (2, 3, 4):
        np.testing.assert_allclose(
            nnlib.function([x], x[0, :2] + factor * T.log1p(1 / x.shape))(0 * X), factor * np.log1p([0.2, 0.25])
        )


def test_random_bits_are_equal_for_constant_and_symbolic_state():
    state = T.vector(dtype="uint64")
    zeros = np.zeros(3, "uint64")
    call_site = T.as_tensor(np.uint64(1))
    count = T.as_tensor(np.int64(5))
    bits = [RandomBits()(source, call_site, count) for source in (state, T.as_tensor(zeros))]

    expected, actual = nnlib.function([state], bits)(zeros)

    np.testing.assert_array_equal(actual, expected)
    assert len(np.unique(actual)) > 1


def test_an_integer_input_may_set_a_shape():
    x = T.vector()
    k = T.iscalar()
    function = nnlib.function(
        [x, k], [build_scan(lambda p, x: p * x, [], [T.ones_like(x)], [x], n_steps=k)[-1], x[:k].sum()]
    )

    actual = [[output.tolist() for output in function([2, 3, 4], exponent)] for exponent in (1, 2)]

    assert actual == [[[2, 3, 4], 2], [[4, 9, 16], 5]]


@pytest.mark.parametrize(
    "build_graph",
    [lambda x, i: x[i], lambda x, i: x[i[1]], lambda x, i: x[i].inc(1), lambda x, i: build_scan(lambda j: x[j], [i])],
)
def test_an_index_out_of_range_raises(build_graph):
    x = T.matrix()
    i = T.lvector()
    with pytest.raises(IndexError, match=r"9999 .* size 5"):
        nnlib.function([x, i], build_graph(x, i))(X, [0, 9999, 1])


def test_an_assertion_raises_only_if_its_condition_is_false():
    x = T.scalar()
    compute_root = nnlib.function([x], T.sqrt(Assert("negative")(x, x >= 0)))
    assert compute_root(4) == 2
    with pytest.raises(AssertionError, match="negative"):
        compute_root(-1)


def test_ifelse_checks_only_the_selected_branch():
    x = T.vector()
    i = T.lscalar()
    get_element = nnlib.function([x, i], ifelse(i < x.shape[0], x[i], x.sum()))
    assert [get_element([1, 2], 1), get_element([1, 2], 5)] == [2, 3]
    with pytest.raises(IndexError, match="-3"):
        get_element([1, 2], -3)


@pytest.mark.parametrize(
    ("build_graph", "message"),
    [(lambda a, b: a + b, r"\(2, 3\), \(1, 3\)"), (lambda a, b: a @ b, r"\(2, 3\) and \(1, 3\)")],
)
def test_a_shape_mismatch_error_reports_both_shapes(build_graph, message):
    a, b = T.matrices("a", "b")
    with pytest.raises(ValueError, match=message):
        nnlib.function([a, b], build_graph(a, b))(np.ones((2, 3)), np.ones((1, 3)))


@pytest.mark.parametrize(
    ("build_graph", "message"),
    [
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: ifelse(x[0] > 0, x, x[1:]), r"same shape, but got \(2,\) and \(1,\)"),
        (lambda x: T.arange(x.sum().astype("int64")), "depends on the data"),
        (lambda x: build_scan(lambda p: (p * 2, until(p > 9)), [], [x[0]], n_steps=9), "until"),
    ],
)
def test_a_data_dependent_shape_raises_not_implemented_error(build_graph, message):
    x = T.vector()
    with pytest.raises(NotImplementedError, match=message):
        nnlib.function([x], build_graph(x))([1, 2])


@pytest.mark.parametrize(
    ("build_graph", "message"),
    [
        (lambda x, i: T.unravel_index(i, (3, 4))[0], "Index 50 .* size 12"),
        (lambda x, i: T.ravel_multi_index((i, i), (60, 4)), "Index 50 .* axis 1 with size 4"),
        (lambda x, i: build_scan(lambda row, h: h + row, [x], [x[0]], n_steps=6), "n_steps=6, .* 5 rows"),
        (lambda x, i: i ** (i - 2), "negative power"),
        (lambda x, i: T.concatenate([x, x.T]), r"\(5, 4\), \(4, 5\) cannot be joined"),
        (lambda x, i: x.reshape((-1, 3)), "cannot be reshaped"),
        (lambda x, i: x[:].set(x.T), "cannot be broadcast"),
        (lambda x, i: x[1:].set(x), "cannot be written"),
        (lambda x, i: T.linalg.solve(x, x[0]), r"needs shapes \(m, m\), \(m\)"),
        (lambda x, i: T.linalg.inv(x[:4][0].set(0)), "singular"),
    ],
)
def test_an_invalid_operand_raises_a_value_error(build_graph, message):
    x = T.matrix()
    i = T.lvector()
    with pytest.raises(ValueError, match=message):
        nnlib.function([x, i], build_graph(x, i))(X, [1, 50])


def test_a_vectorized_scan_runs_for_each_element():
    x = T.scalar()
    starts = T.vector()
    counts = pytensor.graph.vectorize_graph(build_scan(lambda n: n + 1, outputs_info=[x], n_steps=3), {x: starts})
    assert nnlib.function([starts], counts)([0, 10]).tolist() == [[1, 2, 3], [11, 12, 13]]


def test_print_op_outputs_the_value_in_its_dtype_on_each_call(capsys):
    x = T.vector()
    function = nnlib.function([x], pytensor.printing.Print("doubled", attrs=["tolist"])(x * 2).sum())
    assert [function([1, 2]), function([2**-200, 0])] == [6, 2**-199]
    assert capsys.readouterr().out == f"doubled tolist = [2.0, 4.0]\ndoubled tolist = [{2**-199}, 0.0]\n"


@pytest.mark.parametrize("uses_all_steps", [False, True])
def test_scan_with_until_stops_at_its_condition(uses_all_steps):
    def add_row(row, second_last, last, limit):
        return [second_last + last + abs(row), row * 2], until(last.sum() > limit)

    inputs = Inputs()
    x = inputs.add_input(X)
    limit = inputs.add_input(0.0)
    sums, doubled = build_scan(add_row, [x], [{"initial": abs(x[:2]), "taps": [-2, -1]}, None], [limit])
    outputs = [sums[-1], doubled[-1, 1:]]
    if uses_all_steps:
        outputs += [sums[0], sums.shape, doubled[-2:][0], sums[:, 1][-1], sums.sum(axis=0), doubled.sum()]
    function = nnlib.function([x, limit], outputs)
    for inputs[limit] in (-1.0, 10.0, 1e9):
        for actual, expected in zip(function(*inputs.values()), run_reference(inputs, outputs), strict=True):
            assert_same_array(actual, expected, 1e-12)


def test_scan_with_until_checks_only_the_steps_that_run():
    x = T.vector()
    indices = build_scan(lambda i, x: (i + 1, until(x[i] > 0)), [], [np.int64(0)], [x], n_steps=10**12)
    find_end = nnlib.function([x], indices[-1])
    assert find_end([0, 1]) == 2
    with pytest.raises(IndexError, match="Index 2"):
        find_end([0, 0])
