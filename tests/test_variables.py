import copy
import pickle

import numpy as np
import pytensor
import pytest

import nnlib


@pytest.fixture(params=[(3,), (20, 3)], ids=["vector", "narrow matrix"])
def counter(request):
    """Return a variable, its initial value, and a function that increments the variable on the device."""
    initial = np.arange(np.prod(request.param), dtype="float32").reshape(request.param)
    w = nnlib.shared(initial)
    return w, initial, nnlib.function([], updates={w: w + 1})


def test_get_value_and_set_value_access_the_device_buffer(counter):
    w, initial, step = counter
    step()
    assert type(w.get_value()) is np.ndarray
    np.testing.assert_array_equal(w.get_value(), initial + 1)
    w.set_value(2 * initial)
    step()
    np.testing.assert_array_equal(w.get_value(), 2 * initial + 1)


@pytest.mark.parametrize("borrow", [False, True])
def test_later_steps_do_not_modify_user_arrays(counter, borrow):
    w, initial, step = counter
    original = initial.copy()
    w.set_value(original, borrow=borrow)
    step()
    retrieved = w.get_value(borrow=borrow)
    step()
    step()
    np.testing.assert_array_equal(original, initial)
    np.testing.assert_array_equal(retrieved, initial + 1)


def test_mutating_a_borrowed_value_updates_the_device_buffer(counter):
    w, _, step = counter
    step()
    w.get_value(borrow=True)[...] = 10
    step()
    assert (w.get_value() == 11).all()


def test_copies_have_the_current_value_and_independent_storage(counter):
    w, initial, step = counter
    step()
    copies = [copy.deepcopy(w), pickle.loads(pickle.dumps(w))]
    step()
    for other in copies:
        nnlib.function([], updates={other: other * 2})()
        np.testing.assert_array_equal(other.get_value(), 2 * (initial + 1))


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "JAX", "NUMBA"])
def test_pytensor_functions_share_the_variable(counter, mode):
    w, initial, step = counter
    pytensor_function = pytensor.function([], w * 1, updates={w: w + 10}, mode=mode)
    step()
    np.testing.assert_array_equal(pytensor_function(), initial + 1)
    step()
    np.testing.assert_array_equal(w.get_value(), initial + 12)


def test_a_value_of_another_shape_raises(counter):
    w, initial, _ = counter
    with pytest.raises(TypeError, match="shape"):
        w.set_value(initial[:1])
    np.testing.assert_array_equal(w.get_value(), initial)
