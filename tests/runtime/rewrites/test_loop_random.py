from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from support import draw_normal

import nnlib
from nnlib.layers import Cell, Dropout, Recurrent
from nnlib.ops.random import CallSiteId

scan = partial(pytensor.scan, return_updates=False)
dropout = Dropout(0.5)
ONES = np.ones((6, 64), "float32")


def run_in_training(x, outputs, X=ONES):
    return nnlib.function([x], outputs, training=True)(X)


def count_unique_rows(array):
    return len(np.unique(np.reshape(array, (-1, ONES.shape[1])), axis=0))


def test_masks_differ_across_iterations_call_sites_and_calls():
    x, w = T.fmatrix(), nnlib.shared(ONES[0])
    draw = nnlib.function([x], [dropout(x), *scan(lambda row: [dropout(row), row * dropout(w)], [x])], training=True)
    masks = np.reshape([draw(ONES) for _ in range(20)], (-1, 64))
    assert count_unique_rows(masks) == len(masks)
    assert np.unique(masks).tolist() == [0, 2]
    assert masks.mean() == pytest.approx(1, abs=4 / masks.size**0.5)


def test_dropout_in_a_loop_is_disabled_in_inference_mode():
    x = T.fmatrix()
    np.testing.assert_array_equal(nnlib.function([x], scan(dropout, [x]))(ONES), ONES)


def test_the_seed_determines_the_masks():
    x = T.fmatrix()
    first = run_in_training(x, scan(dropout, [x]))
    nnlib.seed(0)
    np.testing.assert_array_equal(run_in_training(x, scan(dropout, [x])), first)


@pytest.mark.parametrize("draw", [lambda x: dropout(x[0]), lambda x: scan(dropout, [x], n_steps=1)[0]])
def test_a_mask_from_outside_the_loop_is_the_same_at_every_iteration(draw):
    x = T.fmatrix()
    mask = draw(x)
    expected, rows = run_in_training(x, [mask, scan(lambda row: row * mask, [x])])
    np.testing.assert_array_equal(rows, ONES * expected)


@pytest.mark.parametrize("settings", [{}, {"go_backwards": True}, {"name": "grad_of_loop"}], ids=str)
def test_the_gradient_of_a_map_uses_the_forward_masks(settings):
    x = T.fmatrix()
    rows = scan(dropout, [x], **settings)
    masks, gradient = run_in_training(x, [rows, T.grad(rows.sum(), x)])
    np.testing.assert_array_equal(gradient, masks[::-1] if "go_backwards" in settings else masks)


@pytest.mark.parametrize("truncation", [-1, 4])
def test_the_gradient_of_a_recurrence_uses_the_forward_masks(truncation):
    x = T.fmatrix()
    states = scan(lambda row, h: h + dropout(row), [x], [T.zeros_like(x[0])], truncate_gradient=truncation)
    history, gradient = run_in_training(x, [states, T.grad(states[-1].sum(), x)])
    expected = np.diff(history, axis=0, prepend=0)
    assert count_unique_rows(expected) == len(ONES)
    expected[: 0 if truncation < 0 else -truncation] = 0
    np.testing.assert_array_equal(gradient, expected)


def test_pytensor_pullback_names_have_the_expected_prefix():
    x = T.fmatrix()
    gradient = T.grad(scan(T.tanh, [x], name="loop").sum(), x)
    names = {node.op.name for node in toposort([gradient]) if isinstance(node.op, Scan)}
    assert names == {"loop", "grad_of_loop"}


def test_call_site_loop_depth_matches_the_call_stack():
    x = T.ftensor3()
    outputs = [
        dropout(x),
        scan(dropout, [x]),
        scan(lambda matrix: scan(dropout, [matrix]), [x]),
        scan(dropout, [x], n_steps=1),
    ]
    depths = [
        [call_site.loop_depth for call_site in ancestors([output]) if isinstance(call_site, CallSiteId)]
        for output in outputs
    ]
    assert depths == [[0], [1], [2], [0]]


def scan_until_total(x, **settings):
    def add_row(row, total):
        total += dropout(row)
        return total, until(total.mean() > 3.5)

    return scan(add_row, [x], [T.zeros_like(x[0])], **settings)[-1]


def test_a_loop_with_until_has_a_mask_for_each_iteration():
    x = T.fmatrix()
    total = run_in_training(x, scan_until_total(x), np.ones((9, 4096), "float32"))
    frequencies = np.bincount(total.astype(int) // 2) / total.size
    np.testing.assert_allclose(frequencies, np.array([1, 4, 6, 4, 1]) / 16, atol=0.03)


@pytest.mark.parametrize("name", ["", "grad_of_loop"])
def test_a_scan_name_that_makes_the_direction_ambiguous_raises(name):
    x = T.fmatrix()
    with pytest.raises(ValueError, match="Pass another name"):
        run_in_training(x, scan_until_total(x, name=name))


def test_a_second_order_gradient_uses_the_forward_masks():
    x = T.fmatrix()
    rows = scan(lambda row: dropout(row) ** 2, [x])
    squares, curvature = run_in_training(x, [rows, T.grad(T.grad(rows.sum(), x).sum(), x)])
    np.testing.assert_array_equal(curvature, 2 * squares)


def test_nested_loops_have_a_mask_for_each_pair_of_iterations():
    x = T.ftensor3()
    rows = scan(lambda matrix: scan(dropout, [matrix]), [x])
    masks, gradient = run_in_training(x, [rows, T.grad(rows.sum(), x)], ONES.reshape(2, 3, -1))
    assert count_unique_rows(masks) == len(ONES)
    np.testing.assert_array_equal(gradient, masks)


def test_dropout_of_another_loop_must_be_passed_as_an_argument():
    x = T.fmatrix()
    encoded = scan(dropout, [x])[-1]
    with pytest.raises(ValueError, match="non_sequences"):
        run_in_training(x, scan(lambda row: row * encoded, [x]))
    expected, rows = run_in_training(x, [encoded, scan(T.mul, [x], non_sequences=[encoded])])
    np.testing.assert_array_equal(rows, ONES * expected)


class SummingCell(Cell):
    def advance(self, x, h, state):
        return (h[0] + dropout(x[0]),)


def test_a_cell_has_a_mask_for_each_step_and_its_gradient_uses_them():
    layer, x = Recurrent(SummingCell, 64, 64, W=np.eye(64), U=np.eye(64)), T.tensor3()
    X, mask = 5 + draw_normal(2, 4, 64), np.array([[1, 1, 1, 1], [1, 1, 1, 0]], bool)
    outputs, (last,) = layer.unroll(x, mask=mask)
    history, gradient = run_in_training(x, [outputs, T.grad(last.sum(), x)], X)
    masks = np.diff(history, axis=1, prepend=0) / X * mask[..., None]
    np.testing.assert_allclose(gradient, masks, atol=1e-4)
    assert (gradient.dtype, count_unique_rows(gradient[mask])) == (np.float32, mask.sum())
    np.testing.assert_allclose(nnlib.function([x], layer(x))(X), X.cumsum(axis=1), rtol=1e-5)


def test_cell_dropout_combines_with_layer_dropout_at_batch_size_1():
    layer = Recurrent(SummingCell, 3, 3, variational_dropout=0.1, weight_dropout=0.1)
    initial_weights = layer.cells[0].U.get_value()
    nnlib.fit(layer, draw_normal(1, 4, 3), draw_normal(1, 4, 3, seed=1), loss=nnlib.costs.squared_error)
    assert (layer.cells[0].U.get_value() != initial_weights).any()
