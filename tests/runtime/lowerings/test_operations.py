"""Tests that supported operations match PyTensor's Python linker, and that unsupported operations raise an error."""

import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from differential import apply_in_composite, assert_same_array, build_scan, run_reference
from distribution_cases import TESTED_DISTRIBUTIONS
from operation_cases import GROUPS, Operands
from pytensor.tensor.extra_ops import Bartlett
from pytensor.tensor.fft import rfft
from support import ROOT, run_code

import nnlib
from nnlib.runtime.support import SUPPORTED_OPERATIONS, check_operations

SINGLE_PRECISION_DTYPES = ("bool", "int8", "uint8", "float32", "complex64")


def test_each_supported_operation_has_a_differential_case():
    tested_op_types = {op_type for cases, _ in GROUPS.values() for op_type in cases} | TESTED_DISTRIBUTIONS
    assert tested_op_types == SUPPORTED_OPERATIONS


def test_the_manual_lists_each_supported_operation():
    code_spans = set((ROOT / "docs/operations.md").read_text().split("`"))
    names = {op_type.__name__ for op_type in SUPPORTED_OPERATIONS if op_type.__module__.startswith("pytensor")}
    assert {name for name in names if name not in code_spans and name.removesuffix("RV") not in code_spans} == set()


@pytest.mark.parametrize(("group", "dtype"), [(name, dtype) for name in GROUPS for dtype in GROUPS[name][1]])
def test_operations_match_the_python_linker(group, dtype):
    cases, _ = GROUPS[group]
    operands = Operands(dtype)
    outputs = {}
    for op_type, build_case in cases.items():
        results = build_case(operands)
        for index, result in enumerate(results if isinstance(results, list | tuple) else [results]):
            outputs[f"{op_type.__name__} {index}"] = result
    expected = run_reference(operands.inputs, list(outputs.values()))

    function = nnlib.function(list(operands.inputs), list(outputs.values()))
    actual = function(*operands.inputs.values())

    assert set(cases) <= check_operations(function.program.graph)  # no rewrite has removed a tested operation
    tolerance = 1e-4 if dtype in SINGLE_PRECISION_DTYPES else 1e-9
    for label, *pair in zip(outputs, actual, expected, strict=True):
        assert_same_array(*pair, tolerance, label)


class RedefinedBartlett(Bartlett):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.ones(inputs[0])


@pytest.mark.parametrize(
    ("build_graph", "name"),
    [
        (lambda x: T.unique(x), "Unique"),
        (lambda x: T.j0(x), "J0"),
        (lambda x: T.hyp2f1(x, 1, 2, 0.5), "Hyp2F1"),
        (lambda x: build_scan(lambda row, h: T.j1(h + row), [x], [x[0]]), "J1"),
        (lambda x: apply_in_composite(rfft, x), "RFFTOp"),
        (lambda x: T.signal.convolve2d(T.stack([x, x]), x), "Convolve2d"),
        (lambda x: T.linalg.eigh(x, x)[0], "Eigh with a second matrix"),
        (lambda x: T.linalg.schur(x, sort="lhp")[0], "Schur with sort='lhp'"),
        (lambda x: RedefinedBartlett()(x.shape[0]), "RedefinedBartlett"),
    ],
)
def test_an_unsupported_operation_is_reported_at_construction(build_graph, name):
    x = T.matrix()
    output = build_graph(x)
    with pytest.raises(NotImplementedError, match=name):
        nnlib.function([x], output)


def test_a_wrapped_jax_function_has_a_gradient():
    x = T.fvector()
    gradient = T.grad(pytensor.wrap_jax(jnp.sin)(T.specify_shape(x, 2)).sum(), x)
    np.testing.assert_allclose(nnlib.function([x], gradient)([0, 1]), np.cos([0, 1]), rtol=1e-6)


def test_nnlib_does_not_change_the_global_jax_x64_setting():
    """The subprocess also uses PyTensor's JAX back end, as PyMC does, and registers a `jax_funcify` conversion."""
    code = """
        import jax, numpy as np, pytensor, pytensor.tensor as T, nnlib
        x = T.dvector()
        total = nnlib.shared(np.float64(1))
        nnlib.function([x], updates={total: total + x.sum()})([2**-40])
        print(jax.numpy.ones(1).dtype, total.get_value() == 1 + 2**-40)

        increment = pytensor.function([x], x + 1, mode="JAX")
        from pytensor.link.jax.dispatch import jax_funcify
        class Double(pytensor.graph.Op):
            itypes = otypes = [T.dvector]
            perform = None
        jax_funcify.register(Double, lambda op, **kwargs: lambda x: 2 * x)
        print(nnlib.function([x], Double()(x))([3]), increment([2**-40])[0] == 1 + 2**-40)
    """
    assert run_code(code, JAX_ENABLE_X64="0").split() == ["float32", "True", "[6.]", "True"]
