"""A differential test case for each supported operation, keyed by the operation's class.

A case is a function from `Operands` to outputs. The cases of one group are compiled together.
"""

from functools import cached_property

import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.scalar.basic as S
import pytensor.scalar.math as SM
import pytensor.tensor as T
from differential import Inputs, build_scan
from pytensor.assumptions.specify import assume
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp, ViewOp
from pytensor.conditional import IfElse, ifelse
from pytensor.link.jax.ops import JAXOp
from pytensor.printing import Print
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, math, special, subtensor
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg import constructors, inverse, products, summary
from pytensor.tensor.linalg.decomposition import cholesky, eigen, lu, qr, schur, svd
from pytensor.tensor.linalg.solvers import general, linear_control, psd, triangular
from pytensor.tensor.pad import Pad
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d, convolve1d
from pytensor.tensor.sort import ArgSortOp, SortOp

from nnlib.layers import Conv1D, MaxPool1D
from nnlib.ops import assertions, compiler_hints, convolution, sparse_gradients

L = T.linalg


class Operands:
    """Symbolic inputs of one `dtype`. `inputs` maps each input to its test value."""

    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        self.inputs = Inputs()
        self.rng = np.random.default_rng(0)

    def make_input(self, value):
        return self.inputs.add_input(np.asarray(value).astype(self.dtype))

    def draw_input(self, *shape):
        if self.dtype.kind in "biu":
            return self.make_input(self.rng.integers(-3 if self.dtype.kind == "i" else 0, 4, shape))
        values = self.rng.normal(size=shape)
        return self.make_input(values + 1j * self.rng.normal(size=shape) if self.dtype.kind == "c" else values)

    def make_index(self, value):
        return self.inputs.add_input(value, "int64")

    @cached_property
    def value_grid(self):
        """Two vectors that enumerate the Cartesian product of a list of typical and edge-case values."""
        values = {
            "b": [0, 1],
            "u": [0, 1, 2, 7],
            "i": [-7, -1, 0, 1, 2, 7],
            "f": [-np.inf, -7.5, -2.5, -1, -0.3, 0, 0.5, 1, 1.5, 30, np.inf, np.nan],
            "c": [0.5 + 0.25j, -1.5 + 2j, 0.3 - 1j],
        }[self.dtype.kind]
        return [self.make_input(axis.ravel()) for axis in np.meshgrid(values, values)]

    @cached_property
    def positive_grid(self):
        return [self.make_input(axis.ravel()) for axis in np.meshgrid([0.01, 0.5, 1, 3.5, 25], [0.02, 0.7, 1, 4, 20])]

    @cached_property
    def x(self):
        return self.draw_input(3, 4)

    @cached_property
    def tensor3(self):
        return self.draw_input(2, 3, 4)

    @cached_property
    def square_matrix(self):
        return self.make_input(np.random.default_rng(1).normal(size=(4, 4)) + 4 * np.eye(4)[::-1] * (1 + np.arange(4)))

    @cached_property
    def dominant_matrix(self):
        """A diagonally dominant matrix whose lower and upper triangles define different positive definite matrices."""
        return self.draw_input(4, 4) / 4 + self.make_input(np.diag([3, 5, 7, 9]))

    @cached_property
    def indices(self):
        return self.make_index([2, -1, 0])


class UnrewrittenOp(SymbolicOp):
    """An operation that applies `function` without rewrites.

    The inner graph of a `SymbolicOp` is not rewritten, so its identity operations are lowered.
    """

    __props__ = ("function",)

    def build_inner_graph(self, x):
        return [self.function(x)]


def make_unary_case(op):
    return lambda o: Elemwise(op)(o.value_grid[0])


def make_binary_case(op):
    return lambda o: Elemwise(op)(*o.value_grid)


def make_scalar_cases(unary=(), binary=()):
    return {type(op): make_unary_case(op) for op in unary} | {type(op): make_binary_case(op) for op in binary}


def apply_composite(o):
    scalar_type = S.get_scalar_type(o.dtype.name)
    a = scalar_type()
    b = scalar_type()
    return Elemwise(S.Composite([a, b], [a * b + a, S.maximum(a, b)]))(*o.value_grid)


ORDERING_CASES = make_scalar_cases(binary=[S.lt, S.gt, S.le, S.ge, S.eq, S.neq, S.maximum, S.minimum, S.add, S.mul]) | {
    S.Switch: lambda o: [
        T.switch(o.value_grid[0], *o.value_grid[::-1]),
        T.switch(o.value_grid[0], o.value_grid[1], np.int8(3)),
    ],
    S.Clip: lambda o: T.clip(o.value_grid[0], o.value_grid[1], o.value_grid[1][::-1]),
    S.Cast: lambda o: [abs(o.x).astype(dtype) for dtype in ("bool", "uint8", "int32", "int64")],
    S.Second: lambda o: T.second(o.x, o.x[0]),
    S.Composite: apply_composite,
}
BITWISE_CASES = make_scalar_cases(unary=[S.invert], binary=[S.or_, S.xor, S.and_])
ARITHMETIC_CASES = make_scalar_cases(unary=[S.neg, S.abs, S.sign, S.sqr], binary=[S.sub, S.int_div, S.mod]) | {
    S.Pow: lambda o: o.value_grid[0] ** abs(o.x[0, 0]),
}
ANALYTIC_CASES = make_scalar_cases(
    unary=[
        *(S.reciprocal, S.log, S.log2, S.log10, S.log1p, S.exp, S.exp2, S.expm1, S.sqrt, S.cos, S.sin, S.tan),
        *(S.arccos, S.arcsin, S.arctan, S.cosh, S.sinh, S.tanh, S.arccosh, S.arcsinh, S.arctanh),
    ],
    binary=[S.true_div],
)
REAL_CASES = make_scalar_cases(
    unary=[
        *(S.isnan, S.isinf, S.ceil, S.floor, S.trunc, S.round_half_to_even, S.round_half_away_from_zero),
        *(SM.erf, SM.erfc, SM.erfcx, SM.erfinv, SM.erfcinv, SM.gamma, SM.gammaln, SM.psi),
        *(SM.sigmoid, SM.softplus, SM.log1mexp),
    ],
    binary=[S.arctan2, S.pow],
) | {
    S.Identity: lambda o: UnrewrittenOp(function=Elemwise(S.identity))(o.x),
}
#: Special functions compile slowly, so they are tested with only one dtype.
SPECIAL_CASES = make_scalar_cases(unary=[SM.tri_gamma, SM.i0, SM.i1]) | {
    SM.NdtriExp: lambda o: Elemwise(SM.ndtri_exp)(
        o.make_input([-np.inf, -1e4, -200, -61, -59, -3, -0.1, -1e-12, 0, 1])
    ),
    SM.Owens_t: lambda o: T.owens_t(o.x, o.x[::-1]),
    SM.PolyGamma: lambda o: T.polygamma(o.make_index(np.arange(25) % 4), o.positive_grid[0] * -1.3),
    SM.GammaInc: lambda o: T.gammainc(T.floor(o.positive_grid[0] * 4) / 4, o.positive_grid[1]),
    SM.GammaIncC: lambda o: T.gammaincc(*o.positive_grid),
    SM.BetaInc: lambda o: T.betainc(*o.positive_grid, o.make_input(np.linspace(0, 1, 25))),
}
COMPLEX_CASES = make_scalar_cases(unary=[S.real, S.imag, S.conj, S.abs], binary=[S.mul, S.sub, S.pow, S.eq]) | {
    S.Complex: lambda o: T.complex(T.imag(o.x), T.real(o.x[0])),
}


def reduce_over_axes(reduce, **options):
    return lambda o: [reduce(o.tensor3, axis=axis, **options) for axis in (None, 1, (0, 2))]


def write_to_selections(o):
    mask = o.inputs.add_input([True, False, True])
    return [
        o.x[o.indices].inc(o.x),
        o.x[:, o.indices[1:]].set(o.x[:, :2]),
        T.inc_subtensor(o.x[o.indices], o.x[0], ignore_duplicates=True),
        o.x[mask].set(o.x[1]),
        o.tensor3[:, mask].inc(o.x[0, 0]),
        o.x[:, :3][mask].set(o.x[0, 0]),
        o.x[o.x > 0].set(o.x[0, 0]),
    ]


def pad_in_each_mode(o):
    outputs = [T.pad(o.x, ((1, 2), (0, 5)), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")]
    return [*outputs, T.pad(o.x, 1, constant_values=(1, 0)), T.pad(o.x, 1, "maximum", stat_length=2)]


ARRAY_CASES = {
    math.Sum: lambda o: [*reduce_over_axes(T.sum)(o), o.x[:0].sum(axis=0), o.x[:, :3][o.x[:, 0] > 0].sum()],
    math.Prod: reduce_over_axes(T.prod),
    math.Max: lambda o: [*reduce_over_axes(T.max)(o), T.max(o.x[:0], axis=0, initial=-np.inf), o.value_grid[0].max()],
    math.Min: lambda o: [math.Min(axis)(o.tensor3) for axis in (None, 1)],
    math.All: reduce_over_axes(T.all),
    math.Any: reduce_over_axes(T.any),
    math.Argmax: lambda o: [
        *reduce_over_axes(T.argmax)(o),
        o.value_grid[0].argmax(),
        o.draw_input(2, 300).argmax(axis=1),
    ],
    math.Dot: lambda o: [o.x @ o.x.T, o.x[0] @ o.x[1], T.dot(o.tensor3, o.x.T)],
    BatchedDot: lambda o: BatchedDot()(o.tensor3, o.tensor3.mT),
    Blockwise: lambda o: [o.tensor3 @ o.x.T, T.vectorize(lambda row, i: row[i], "(n),()->()")(o.tensor3, o.indices)],
    SortOp: lambda o: [T.sort(o.x, axis=0), T.sort(o.value_grid[0])],
    ArgSortOp: lambda o: [T.argsort(o.x, axis=0, kind="stable"), T.argsort(o.value_grid[0], kind="stable")],
    extra_ops.SearchsortedOp: lambda o: [
        T.searchsorted(T.sort(o.value_grid[0]), o.value_grid[1], side="right"),
        T.searchsorted(o.x[0], o.x, sorter=T.argsort(o.x[0])),
    ],
    extra_ops.CumOp: lambda o: [o.x.cumsum(), o.x.cumprod(axis=1)],
    extra_ops.Repeat: lambda o: T.repeat(o.x, np.array([2, 0, 1]), axis=0),
    extra_ops.FillDiagonal: lambda o: [T.fill_diagonal(x, o.x[0, 1]) for x in (o.x, o.x.T, o.draw_input(2, 2, 2))],
    DimShuffle: lambda o: [o.tensor3.dimshuffle(2, "x", 0, 1), o.x[:1].squeeze(0)],
    basic.Join: lambda o: T.concatenate([o.x, o.x[:, :1], o.inputs.add_input(np.ones((3, 2), "bool"))], axis=-1),
    basic.Split: lambda o: T.split(o.x, [1, 0, o.x.shape[1] - 1], n_splits=3, axis=1),
    basic.MakeVector: lambda o: T.stack([o.x[0, 0], o.x[1, 2]]),
    basic.ExtractDiag: lambda o: [o.tensor3.diagonal(offset, 2, 0) for offset in (-1, 0, 5)],
    basic.Alloc: lambda o: T.alloc(o.x[0], 2, o.x.shape[0], 4),
    Reshape: lambda o: [o.tensor3.reshape((-1, o.x.shape[0])), o.x[:0].reshape((4, 0))],
    SpecifyShape: lambda o: T.specify_shape(o.x, (3, None)),
    subtensor.Subtensor: lambda o: [o.x[::-2, 1:9], o.tensor3[-1, o.indices[1]], o.x[2:1]],
    subtensor.AdvancedSubtensor: lambda o: [
        o.tensor3[:, o.indices, o.indices],
        o.tensor3[o.indices[1:], :, o.indices[:2]],
        o.x[np.array([True, False, True])],
        o.x[:0][o.indices[:0]],
    ],
    subtensor.IncSubtensor: lambda o: [o.x[::-1, 1].set(o.x[:, 0]), o.x[::2].inc(o.x[0]), o.x[3:].set(o.x[0])],
    subtensor.AdvancedIncSubtensor: write_to_selections,
}


def apply_op_from_graph(o):
    x = o.x.type()
    return OpFromGraph([x], [x.T, x.sum(axis=0)])(o.x)


def apply_wrapped_function(o):
    return JAXOp([T.fmatrix], [T.fmatrix], lambda x: (jnp.flip(x),))(o.x.astype("float32"))


NNLIB_CASES = {
    convolution.Convolution: lambda o: Conv1D(4, 2, 2)(o.tensor3),
    convolution.WindowOp: lambda o: MaxPool1D(2)(o.tensor3),
    convolution.WindowGradient: lambda o: T.grad(T.sin(MaxPool1D(2)(o.tensor3)).sum(), o.tensor3),
    compiler_hints.OptimizationBarrier: lambda o: compiler_hints.add_barrier(o.x),
    compiler_hints.DeviceSwitch: lambda o: compiler_hints.select_by_device(3, 3),
    compiler_hints.SumOfSquares: lambda o: compiler_hints.sum_squares(o.x),
    compiler_hints.TopK: lambda o: compiler_hints.find_top_k(o.x, 2),
    assertions.FormattedAssert: lambda o: assertions.assert_condition(
        o.x, o.indices < 3, "{} is not below 3.", o.indices
    ),
    sparse_gradients.FirstOccurrence: lambda o: sparse_gradients.FirstOccurrence()(
        o.make_index([4, 1, 0]), T.constant(np.int64(5))
    ),
}
OTHER_CASES = {
    Elemwise: lambda o: [o.x + o.x[0] * o.indices[:, None], o.make_index(2**24 + 1) > o.make_input(2**24)],
    CAReduce: lambda o: [
        *(CAReduce(op, axis=1)(o.x) for op in (S.add, S.mul, S.maximum, S.minimum)),
        *(
            CAReduce(op, axis=axis)(o.make_index([[7, 5], [6, 12]]))
            for op in (S.and_, S.or_, S.xor)
            for axis in (0, None)
        ),
    ],
    math.ProdWithoutZeros: lambda o: math.ProdWithoutZeros(axis=1)(o.make_input([[0, 2, 3], [0, 0, 0], [1, 2, 4]])),
    special.Softmax: reduce_over_axes(special.softmax),
    special.LogSoftmax: reduce_over_axes(special.log_softmax),
    Einsum: lambda o: [T.einsum("abc,dc,de->ae", o.tensor3, o.x, o.x), T.einsum("ii->i", o.square_matrix)],
    Convolve1d: lambda o: [convolve1d(o.x, o.x[0, :2], mode) for mode in ("full", "valid", "same")],
    Pad: pad_in_each_mode,
    extra_ops.Bartlett: lambda o: T.bartlett(o.x.shape[1] + 1),
    extra_ops.UnravelIndex: lambda o: [
        index for order in "CF" for index in T.unravel_index(o.make_index([1, 5, 23]), o.tensor3.shape, order)
    ],
    extra_ops.RavelMultiIndex: lambda o: [
        T.ravel_multi_index((o.indices + 1, o.indices + 2), sizes, mode, order)
        for mode, sizes in [("raise", (4, 5)), ("wrap", (2, 3)), ("clip", (2, 3))]
        for order in "CF"
    ],
    basic.ARange: lambda o: [T.arange(o.x.shape[0], -4, -2), T.arange(0.5, o.x.shape[1], 0.75)],
    basic.Eye: lambda o: [T.eye(o.x.shape[0], 5, o.indices[1]), T.eye(o.x.shape[0], dtype="bool")],
    basic.AllocEmpty: lambda o: T.empty(o.x.shape, o.dtype.name)[:2].set(o.x[:2])[2:].set(o.x[0]),
    basic.ScalarFromTensor: lambda o: o.x[o.indices[0]],
    basic.TensorFromScalar: lambda o: T.tensor_from_scalar(S.exp(T.scalar_from_tensor(o.x[0, 0]))),
    Shape: lambda o: o.tensor3.shape,
    Shape_i: lambda o: Shape_i(1)(o.tensor3),
    DeepCopyOp: lambda o: DeepCopyOp()(o.x),
    ViewOp: lambda o: UnrewrittenOp(function=pytensor.gradient.zero_grad)(o.x),
    TypeCastingOp: lambda o: UnrewrittenOp(function=lambda x: assume(x, symmetric=True))(o.x @ o.x.T),
    CheckAndRaise: lambda o: Assert()(o.x, o.indices[0] > 0),
    Print: lambda o: Print(global_fn=lambda op, value: None)(o.x),
    IfElse: lambda o: [ifelse(o.indices[index] > 0, o.x, -o.x) for index in (0, 1)],
    Scan: lambda o: build_scan(lambda row, total: T.sin(total) + row, [o.x], [o.x[0]]),
    OpFromGraph: apply_op_from_graph,
    JAXOp: apply_wrapped_function,
}


def decompose_eigh(o):
    """Return the absolute values of the `eigh` outputs: eigenvectors are unique only up to a factor of modulus 1."""
    return [abs(factor) for lower in (True, False) for factor in L.eigh(o.dominant_matrix, lower=lower)]


def decompose_svd(o):
    outputs = [abs(factor) for is_full in (True, False) for factor in L.svd(o.x, full_matrices=is_full)]
    return [*outputs, L.svd(o.tensor3, compute_uv=False)]


def solve_with_each_structure(o):
    structures = ("gen", "sym", "her", "pos", "tridiagonal", "banded", "diagonal", "lower triangular")
    outputs = [
        L.solve(o.dominant_matrix, o.x[0], assume_a=name, lower=lower) for name in structures for lower in (True, False)
    ]
    return [
        *outputs,
        L.solve(o.square_matrix, o.x.T, transposed=True),
        L.solve(o.draw_input(2, 4, 4), o.x[0], b_ndim=1),
    ]


LINALG_CASES = {
    cholesky.Cholesky: lambda o: [
        L.cholesky(o.dominant_matrix),
        L.cholesky(o.dominant_matrix, lower=False),
        L.cholesky(-o.dominant_matrix),
    ],
    eigen.Eig: lambda o: [abs(factor) for factor in L.eig(o.square_matrix)],
    eigen.Eigh: decompose_eigh,
    eigen.Eigvalsh: lambda o: [eigen.Eigvalsh(lower=lower)(o.dominant_matrix) for lower in (True, False)],
    lu.LU: lambda o: [
        *L.lu(o.square_matrix),
        *L.lu(o.square_matrix, permute_l=True),
        *L.lu(o.square_matrix, p_indices=True),
    ],
    lu.LUFactor: lambda o: [
        *L.lu_factor(o.square_matrix),
        L.lu_solve(L.lu_factor(o.square_matrix), o.x[0], trans=True),
    ],
    lu.PivotToPermutations: lambda o: [
        lu.PivotToPermutations(inverse)(o.make_index([2, 3, 3, 3])) for inverse in (True, False)
    ],
    qr.QR: lambda o: [*L.qr(o.x.T), *L.qr(o.x.T, mode="economic"), L.qr(o.x.T, mode="r"), *L.qr(o.x, pivoting=True)],
    schur.Schur: lambda o: [
        abs(factor) for output in ("real", "complex") for factor in L.schur(o.square_matrix, output=output)
    ],
    svd.SVD: decompose_svd,
    inverse.MatrixInverse: lambda o: L.inv(o.square_matrix),
    inverse.MatrixPinv: lambda o: [
        L.pinv(o.x),
        L.pinv(o.dominant_matrix, hermitian=True),
        L.pinv(o.make_input(np.ones((2, 3)))),
    ],
    products.Expm: lambda o: [L.expm(o.square_matrix / 8), L.expm(o.make_input([[-1e6, 0], [0, 0]]))],
    products.Sqrtm: lambda o: L.sqrtm(o.dominant_matrix),
    summary.Det: lambda o: [L.det(o.square_matrix), L.det(o.tensor3[:, :, :3])],
    summary.SLogDet: lambda o: summary.SLogDet()(o.dominant_matrix),
    general.Solve: solve_with_each_structure,
    psd.CholeskySolve: lambda o: [L.cho_solve((o.dominant_matrix, lower), o.x.T) for lower in (True, False)],
    triangular.SolveTriangular: lambda o: [
        L.solve_triangular(o.dominant_matrix, o.x[0], lower=True, trans=1),
        L.solve_triangular(o.dominant_matrix, o.x.T, unit_diagonal=True),
        L.solve_triangular(o.dominant_matrix * o.make_input([1, 0, 1, 1]), o.x[1]),
    ],
    linear_control.SolveSylvester: lambda o: L.solve_sylvester(o.dominant_matrix[:3, :3], o.dominant_matrix, o.x),
    constructors.BlockDiagonal: lambda o: L.block_diag(o.x, o.square_matrix),
}

#: Each group of test cases, with the dtypes to test.
GROUPS = {
    "ordering": (ORDERING_CASES, ["bool", "uint8", "int64", "float32"]),
    "bitwise": (BITWISE_CASES, ["bool", "uint8", "int32"]),
    "arithmetic": (ARITHMETIC_CASES, ["int8", "int64", "float32", "float64"]),
    "analytic": (ANALYTIC_CASES, ["int32", "float32", "complex128"]),
    "real": (REAL_CASES, ["float32", "float64"]),
    "special": (SPECIAL_CASES, ["float64"]),
    "complex": (COMPLEX_CASES, ["complex64"]),
    "array": (ARRAY_CASES, ["bool", "int8", "float32"]),
    "other": (OTHER_CASES, ["float64"]),
    "nnlib": (NNLIB_CASES, ["float32"]),
    "linalg": (LINALG_CASES, ["float64"]),
    "factorization": ({op: LINALG_CASES[op] for op in (cholesky.Cholesky, lu.LU, inverse.MatrixPinv)}, ["float32"]),
}
