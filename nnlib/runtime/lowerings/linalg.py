"""Linear algebra. As in LAPACK, a routine for symmetric or triangular matrices reads one triangle only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import linalg
from pytensor.graph import Apply, Op
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eig, Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.lu import LU, LUFactor, PivotToPermutations
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.schur import Schur
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixInverse, MatrixPinv
from pytensor.tensor.linalg.products import Expm, Sqrtm
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.linear_control import SolveSylvester
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.utils import _parse_gufunc_signature

from nnlib.runtime.lowerings.blockwise import check_core_shapes
from nnlib.runtime.tracing import Trace, lower_node, pack_results

_MAX_SQUARING_COUNT = 64  # JAX's expm returns NaN if a matrix requires more squarings
_PINV_CUTOFF = 1e-15  # NumPy's default, relative to the largest singular value


def _check_and_cast_operands(trace: Trace, node: Apply, inputs: tuple[Any, ...]) -> list[Array]:
    """Check the shapes of `inputs`, and cast them to the precision of `node.outputs`, with a minimum of float32."""
    signature = "(m,m)->(m)" if isinstance(node.op, Eigh | Eigvalsh) else node.op.gufunc_signature
    check_core_shapes(node.op, _parse_gufunc_signature(signature)[0], inputs)
    arrays = trace.to_arrays(inputs, node.inputs)
    real_dtypes = [np.finfo(trace.get_dtype(y)).dtype for y in node.outputs if "int" not in y.dtype]
    complex_dtypes = [x.dtype for x in arrays if x.dtype.kind == "c"]
    dtype = np.result_type("float32", *real_dtypes, *complex_dtypes)
    return [x.astype(dtype) for x in arrays]


def _register_routine(op_type: type, routine: Callable[..., Any]) -> None:
    """Lower `op_type` as `routine(op, *matrices)`."""

    def lower_routine(op: Op, trace: Trace, node: Apply, *inputs: Any) -> Any:
        results = routine(op, *_check_and_cast_operands(trace, node, inputs))
        return pack_results(node, results) if isinstance(results, tuple) else results

    lower_node.register(op_type, lower_routine)


def _mirror_triangle(a: Array, is_lower: bool, conjugate: bool = True) -> Array:
    """Return the Hermitian or symmetric matrix that the lower or upper triangle of `a` defines."""
    mask = np.tri(len(a), dtype=bool)
    return jnp.where(mask if is_lower else mask.T, a, a.T.conj() if conjugate else a.T)


def _fill_nan_if_singular(factor: Array, result: Array) -> Array:
    """Return `result`, or NaN if the triangular `factor` has a zero on its diagonal."""
    return jnp.where((jnp.diagonal(factor) == 0).any(), np.nan, result)


def _compute_cholesky(op: Cholesky | Solve, a: Array) -> Array:
    factor = linalg.cholesky(_mirror_triangle(a, op.lower), lower=op.lower)
    return jnp.where(jnp.isnan(factor).any(), np.nan, factor)


def _compute_lu(op: LU, a: Array) -> tuple[Array, ...]:
    first, *factors = linalg.lu(a, permute_l=op.permute_l)
    return (first.real.argmax(axis=1) if op.p_indices else first, *factors)


def _compute_lu_factor(op: LUFactor, a: Array) -> tuple[Array, Array]:
    factors, pivots = linalg.lu_factor(a)
    return _fill_nan_if_singular(factors, factors), pivots


def _compute_pinv(op: MatrixPinv, a: Array) -> Array:
    """Compute the pseudoinverse with NumPy's cutoff, which assumes a float64 decomposition."""
    a = a.astype(np.promote_types(a.dtype, "float64"))
    return jnp.linalg.pinv(_mirror_triangle(a, True) if op.hermitian else a, _PINV_CUTOFF, op.hermitian)


def _compute_sqrtm(op: Sqrtm, a: Array) -> Array:
    """Return the principal square root of `a`, or NaN if `a` is real and has a negative real eigenvalue."""
    root = linalg.sqrtm(a)
    if a.dtype.kind == "c":
        return root
    eigenvalues = jnp.linalg.eigvals(a)
    return jnp.where(((eigenvalues.real < 0) & (eigenvalues.imag == 0)).any(), np.nan, root.real)


def _solve_system(op: Solve, a: Array, b: Array) -> Array:
    if op.assume_a == "pos":
        return linalg.cho_solve((_compute_cholesky(op, a), op.lower), b)
    if op.assume_a == "tridiagonal":
        diagonals = jnp.pad(jnp.diagonal(a, -1), (1, 0)), jnp.diagonal(a), jnp.pad(jnp.diagonal(a, 1), (0, 1))
        return lax.linalg.tridiagonal_solve(*diagonals, b if b.ndim == 2 else b[:, None]).reshape(b.shape)
    if op.assume_a in ("sym", "her"):
        a = _mirror_triangle(a, op.lower, conjugate=op.assume_a == "her")
    factors, pivots = linalg.lu_factor(a)
    return _fill_nan_if_singular(factors, linalg.lu_solve((factors, pivots), b))


def _solve_triangular(op: SolveTriangular, a: Array, b: Array) -> Array:
    solution = linalg.solve_triangular(a, b, lower=op.lower, unit_diagonal=op.unit_diagonal)
    return solution if op.unit_diagonal else _fill_nan_if_singular(a, solution)


_ROUTINES: dict[type, Callable[..., Any]] = {
    Cholesky: _compute_cholesky,
    CholeskySolve: lambda op, factor, b: linalg.cho_solve((factor, op.lower), b),
    Det: lambda op, a: jnp.linalg.det(a),
    Eig: lambda op, a: jnp.linalg.eig(a),
    Eigh: lambda op, a: jnp.linalg.eigh(_mirror_triangle(a, op.lower)),
    Eigvalsh: lambda op, a: jnp.linalg.eigvalsh(_mirror_triangle(a, op.lower)),
    Expm: lambda op, a: linalg.expm(a, max_squarings=_MAX_SQUARING_COUNT),
    LU: _compute_lu,
    LUFactor: _compute_lu_factor,
    MatrixPinv: _compute_pinv,
    QR: lambda op, a: linalg.qr(a, mode=op.mode, pivoting=op.pivoting),
    Schur: lambda op, a: linalg.schur(a, output=op.output),
    SLogDet: lambda op, a: jnp.linalg.slogdet(a),
    Solve: _solve_system,
    SolveSylvester: lambda op, a, b, c: linalg.solve_sylvester(a, b, c, tol=0),
    SolveTriangular: _solve_triangular,
    Sqrtm: _compute_sqrtm,
    SVD: lambda op, a: jnp.linalg.svd(a, full_matrices=bool(op.full_matrices), compute_uv=bool(op.compute_uv)),
}
for _op_type, _routine in _ROUTINES.items():
    _register_routine(_op_type, _routine)


@lower_node.register
def _lower_inverse(op: MatrixInverse, trace: Trace, node: Apply, *inputs: Any) -> Any:
    (a,) = _check_and_cast_operands(trace, node, inputs)
    factors, pivots = linalg.lu_factor(a)
    trace.add_check(jnp.diagonal(factors).all(), partial(np.linalg.LinAlgError, "A singular matrix has no inverse."))
    return linalg.lu_solve((factors, pivots), jnp.eye(len(a), dtype=a.dtype))


@lower_node.register
def _lower_pivots(op: PivotToPermutations, trace: Trace, node: Apply, pivots: Any) -> Any:
    pivots = trace.to_array(pivots, node.inputs[0]).astype("int32")
    permutation = lax.linalg.lu_pivots_to_permutation(pivots, len(pivots))
    return permutation if op.inverse else jnp.argsort(permutation)


@lower_node.register
def _lower_block_diagonal(op: BlockDiagonal, trace: Trace, node: Apply, *inputs: Any) -> Any:
    return linalg.block_diag(*trace.to_arrays(inputs, node.outputs * len(inputs)))
