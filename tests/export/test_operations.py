"""Tests that compare the exported operations of `nnlib.function` with PyTensor's Python linker and NumPy."""

import itertools

import numpy as np
import pytensor.tensor as T
import pytest
from differential import Inputs, assert_same_array, build_scan, run_reference
from exported_models import ExportedModel, compare_graph
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from operation_cases import GROUPS, Operands
from pytensor.conditional import ifelse
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from support import ROOT, draw_normal

import nnlib

#: The operations in operation_cases.py that have at least one case that cannot be exported.
UNSUPPORTED = {
    *("Erfcx", "Erfinv", "Erfcinv", "Gamma", "GammaLn", "Psi", "Blockwise", "FillDiagonal", "CAReduce"),
    *("ProdWithoutZeros", "Convolve1d", "Bartlett", "UnravelIndex", "RavelMultiIndex", "JAXOp"),
}
#: The (`GROUPS` key, dtype) pairs to test.
GROUP_DTYPE_PAIRS = [
    *(("ordering", "bool"), ("ordering", "float32"), ("bitwise", "uint8"), ("arithmetic", "int64")),
    *(("arithmetic", "float32"), ("analytic", "float64"), ("real", "float32"), ("real", "float64")),
    *(("array", "float32"), ("other", "float64")),
]


def export_graph(inputs, outputs):
    return ExportedModel(nnlib.function(list(inputs), outputs))


def assert_matches_reference(inputs, outputs, tolerance=1e-9):
    expected = run_reference(inputs, list(outputs.values()))
    actual = export_graph(inputs, list(outputs.values())).run(*inputs.values())
    for label, *pair in zip(outputs, actual, expected, strict=True):
        assert_same_array(*pair, tolerance, str(label))


@pytest.mark.parametrize(("group", "dtype"), GROUP_DTYPE_PAIRS)
def test_exported_operations_match_the_python_linker(group, dtype):
    operands = Operands(dtype)
    outputs = {}
    for op_type, build_case in GROUPS[group][0].items():
        results = [] if op_type.__name__ in UNSUPPORTED else build_case(operands)
        for index, result in enumerate(results if isinstance(results, list | tuple) else [results]):
            outputs[f"{op_type.__name__} {index}"] = result

    assert_matches_reference(operands.inputs, outputs, 1e-4 if dtype == "float32" else 1e-9)


def test_the_manual_lists_each_operation_that_cannot_be_exported():
    assert UNSUPPORTED - set((ROOT / "docs/export.md").read_text().split("`")) == set()


@pytest.mark.parametrize("seed", [*range(6), 660])  # the `ifelse` condition of seed 660 is a weight
def test_an_exported_random_graph_matches_the_python_linker(seed):
    compare_graph(seed)


def test_slices_match_python_semantics_for_all_bounds():
    x = T.lvector()
    start, stop, step = T.lscalars(3)
    constant_slices = [np.s_[2:], np.s_[:-2], np.s_[-3:4], np.s_[:1:-1], np.s_[-4::-1], np.s_[:-3:-2], np.s_[1::2]]
    exported = export_graph(
        [x, start, stop, step], [x[start:stop:step], x[start:stop], *(x[s] for s in constant_slices)]
    )

    for length, *bounds in itertools.product([0, 1, 5], range(-7, 8, 2), range(-6, 7, 2), [-2, -1, 1, 3]):
        array = np.arange(length)
        expected = [array[s].tolist() for s in (slice(*bounds), slice(*bounds[:2]), *constant_slices)]
        assert [result.tolist() for result in exported.run(array, *bounds)] == expected


def test_large_integers_are_exact():
    inputs = Inputs()
    x = inputs.add_input([2**60 + 1, -(2**63), 3, 2**31 + 5])
    y = inputs.add_input([-7, -1, 0, 2**33])

    outputs = [x // y, x % y, x[::2].sum(), x.max(), T.maximum(x, y), x[2] ** 39, x.cumsum(), T.sort(x), x[:1].argmax()]

    assert_matches_reference(inputs, dict(enumerate(outputs)))


def test_common_compositions_match_the_python_linker():
    inputs = Inputs()
    x = inputs.add_input(draw_normal(2, 3, 4, dtype="float64"))
    selected = T.take_along_axis(x, x.argmax(axis=-1, keepdims=True), -1)

    outputs = [T.linalg.norm(x, axis=-1), T.imag(x), x.std(axis=1), T.diff(x, axis=1), T.repeat(x, 2, axis=1), selected]

    assert_matches_reference(inputs, dict(enumerate(outputs)))


def test_results_near_zero_have_a_small_relative_error():
    inputs = Inputs()
    x = inputs.add_input([1e-10, 1e-4, 5, 8], "float32")
    outputs = [T.sigmoid(-4 * x), T.softplus(-4 * x), T.erfc(x), T.log1p(x), T.expm1(x)]

    actual = export_graph(inputs, outputs).run(*inputs.values())

    np.testing.assert_allclose(actual, run_reference(inputs, outputs), rtol=1e-4)


def test_the_stabilizing_rewrites_apply():
    x = T.fvector()
    exported = export_graph([x], [T.log(T.special.softmax(x, axis=0)), T.log(T.sigmoid(x)), T.log(1 + T.exp(-x))])

    results = exported.run(np.array([-500, 500], "float32"))

    np.testing.assert_allclose(results, [[-1000, 0], [-500, 0], [500, 0]])


def test_float64_is_downcast_only_in_operations_with_float32_weights():
    x = T.dvector()
    outputs = [(x - 1e9) * nnlib.shared(np.float32([2])), x + 1]

    scaled, shifted = export_graph([x], outputs).run([1e9 + 0.25])

    assert (scaled.dtype, scaled.tolist()) == ("float32", [0.5])
    assert (shifted.dtype, shifted.tolist()) == ("float64", [1e9 + 1.25])


@pytest.fixture(scope="module")
def exported_checks():
    x, y = T.dvectors(2)
    index = T.lscalar()
    checked_output = ifelse(index < 5, x[index], Assert("y is too small.")(x[0], y[0] > 0))
    return export_graph([x, y, index], [checked_output, x + y])


def test_the_checks_of_an_untaken_branch_do_not_run(exported_checks):
    assert exported_checks.run([1.0, 2.0], [0.0, 0.0], -1)[0] == 2
    assert exported_checks.run([1.0, 2.0], [1.0, 0.0], 9)[0] == 1


@pytest.mark.parametrize(
    ("y", "index", "message"),
    [([0.0, 0.0], 9, "y is too small"), ([0.0, 0.0], 2, "out of data bounds"), ([0.0], 0, "different sizes")],
)
def test_a_failed_check_raises_at_run_time(exported_checks, y, index, message):
    with pytest.raises(InvalidArgument, match=message):
        exported_checks.run([1.0, 2.0], y, index)


def test_a_scan_runs_for_any_number_of_steps():
    x = T.dmatrix()
    sums = build_scan(lambda row, total: total + Assert()(row, row[0] > 0), [x], [T.zeros(x.shape[1])])
    exported = export_graph([x], sums)

    for step_count in (0, 1, 4):
        rows = abs(draw_normal(step_count, 2, dtype="float64"))
        assert_same_array(exported.run(rows)[0], rows.cumsum(axis=0), 1e-12)


def test_a_scan_with_until_returns_the_steps_that_ran():
    limit = T.dscalar()
    powers = build_scan(lambda power: (2 * power, until(2 * power > limit)), [], [np.float64(1)], n_steps=10)

    assert export_graph([limit], powers).run(5.0)[0].tolist() == [2, 4, 8]


@pytest.mark.parametrize(
    ("build_graph", "name"),
    [
        (T.gammaln, "GammaLn"),
        (lambda x: T.linalg.det(x), "Det"),
        (lambda x: build_scan(lambda row, h: T.erfinv(h + row), [x], [x[0]]), "Erfinv"),
        (lambda x: T.complex(x, x), "Complex"),
        (lambda x: x + nnlib.RandomStreams(0).normal(size=x.shape), "Normal"),
    ],
)
def test_an_unsupported_operation_is_named_and_nothing_is_written(build_graph, name, tmp_path):
    x = T.matrix()
    compiled = nnlib.function([x], build_graph(x))

    with pytest.raises(NotImplementedError, match=f"operation {name}.* cannot be exported"):
        nnlib.export_onnx(compiled, tmp_path / "directory/model.onnx")

    assert list(tmp_path.iterdir()) == []
