import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as T
import pytest
from support import (
    build_mlp,
    compile_training_step,
    compute_log_softmax,
    draw_normal,
    evaluate_graph,
    flatten_weights,
    make_blobs,
    run_code,
)

import nnlib
from nnlib.layers import Dense, Logistic


def test_results_have_the_structure_of_the_outputs():
    x = T.vector("x")
    assert nnlib.function([x], {"sum": x.sum(), "max": x.max()})([1, 2]) == {"sum": 3, "max": 2}
    assert nnlib.function([x], [x.sum()])(x=[1, 2]) == [3]
    assert nnlib.function([x])([1]) == []
    result = nnlib.function([x], x)([1, 2])
    assert type(result) is np.ndarray
    assert result.flags.writeable


def test_inputs_may_be_passed_by_name():
    x, y = T.scalar("x"), T.scalar()
    subtract = nnlib.function([x, pytensor.In(y, name="y")], x - y)
    assert [subtract(1, y=5), subtract(y=2, x=3)] == [-4, 1]


def test_updates_are_simultaneous():
    a, b, c = nnlib.shared(1.0), nnlib.shared(2.0), pytensor.shared(3.0)
    rotate = nnlib.function([], a, updates=[(a, b), (b, c), (c, a)])
    assert [rotate() for _ in range(4)] == [1, 2, 3, 1]


def test_a_copied_variable_does_not_share_a_buffer_with_its_source():
    source, target = nnlib.shared([1.0]), nnlib.shared([0.0])
    copy, grow = nnlib.function([], updates={target: source}), nnlib.function([], updates={source: source + 1})
    for _ in range(3):
        copy(), grow()
    assert [source.get_value(), target.get_value()] == [4, 3]


def test_a_pytensor_shared_variable_may_change_shape():
    log, x = pytensor.shared(np.zeros(0)), T.vector()
    append = nnlib.function([x], updates={log: T.concatenate([log, x])})
    append([1]), append([2, 3])
    assert log.get_value().tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="fixed shapes"):
        append.epoch([4, 5], batch_size=1)


def test_the_theano_tutorial_runs_unmodified():
    X, Y = make_blobs(25)
    data, labels = pytensor.shared(X, borrow=True), T.cast(pytensor.shared(Y.astype("float32")), "int32")
    W, index, x, y = pytensor.shared(np.zeros((4, 3), "float32")), T.lscalar(), T.matrix(), T.ivector()
    cost = -T.mean(T.log(T.special.softmax(T.dot(x, W), axis=1))[T.arange(y.shape[0]), y])
    givens = {x: data[index * 10 : (index + 1) * 10], y: labels[index * 10 : (index + 1) * 10]}
    train = nnlib.function([index], cost, updates=[(W, W - 0.1 * T.grad(cost, W))], givens=givens)
    expected = np.zeros((4, 3))
    for number, rows in enumerate([slice(0, 10), slice(10, 20), slice(20, 25)]):
        train(number)
        expected -= (
            0.1 * X[rows].T @ (np.exp(compute_log_softmax(X[rows] @ expected)) - np.eye(3)[Y[rows]]) / len(X[rows])
        )
    np.testing.assert_allclose(W.get_value(), expected, atol=1e-6)
    with pytest.raises(ValueError, match="no rows"):
        train(3)


def test_the_output_dtype_depends_on_the_weight_dtypes():
    x, rate = T.vector(), pytensor.shared(0.5)

    def get_compute_dtype(output):
        result = nnlib.function([x], output)([1 + 1e-12])
        return result.dtype.name, bool(result[0] != 1)

    assert get_compute_dtype(x * nnlib.shared([2.0]) * rate / x.shape[0]) == ("float32", False)
    assert get_compute_dtype(x * nnlib.shared([1.0]) * nnlib.shared(np.ones(1))) == ("float64", True)
    assert get_compute_dtype(x * 2.0 * rate) == ("float64", True)


def test_64_bit_integers_keep_their_range():
    n, w = T.lscalar(), nnlib.shared(1.0)
    assert nnlib.function([n], [n * 3, w])(2**40 + 1)[0] == 3 * (2**40 + 1)


def test_nnlib_does_not_modify_global_jax_settings():
    output = run_code("""
        import jax, pytensor, sys
        before = dict(jax.config.values)
        import nnlib
        print(before.items() <= jax.config.values.items(), pytensor.config.floatX)
        from pytensor.link.jax.dispatch import jax_funcify
        original_registry = dict(jax_funcify.registry)
        nnlib.function([], nnlib.shared(1.0) * 2)()
        print(jax.config.jax_enable_x64, original_registry == dict(jax_funcify.registry))
    """)
    assert output.split() == ["True", "float64", "True", "True"]


def make_memory_map(array, directory):
    np.save(directory / "array.npy", array)
    return np.load(directory / "array.npy", mmap_mode="r")


FORMS = {
    "wide types": lambda X, Y, directory: (X.astype("float64"), Y.astype("int64")),
    "uint8 labels": lambda X, Y, directory: (X, Y.astype("uint8")),
    "whole float labels": lambda X, Y, directory: (X, Y.astype("float64")),
    "lists": lambda X, Y, directory: (X.tolist(), Y.tolist()),
    "pandas": lambda X, Y, directory: (pd.DataFrame(X, range(99, 49, -1)), pd.Series(Y, range(99, 49, -1))),
    "nullable pandas": lambda X, Y, directory: (pd.DataFrame(X).astype("Float64"), pd.Series(Y, dtype="Int64")),
    "read-only": lambda X, Y, directory: (np.broadcast_to(X, X.shape), np.broadcast_to(Y, Y.shape)),
    "strided": lambda X, Y, directory: (X.repeat(2, axis=1)[:, ::2], Y[::-1].copy()[::-1]),
    "big-endian": lambda X, Y, directory: (X.astype(">f4"), Y.astype(">i4")),
    "memory-mapped": lambda X, Y, directory: (make_memory_map(X, directory), Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_input_type_matches_contiguous_arrays(form, tmp_path):
    def train_model(X, Y):
        nnlib.seed(0)
        model = Logistic(4, 3)
        compile_training_step(model)(X, Y)
        compile_training_step(model).epoch(X, Y, batch_size=8, shuffle=True)
        nnlib.fit(model, X, Y, batch_size=8)
        return [*flatten_weights(model), *nnlib.evaluate(model, X, Y).values(), *nnlib.predict(model, X).ravel()]

    assert train_model(*FORMS[form](*make_blobs(), tmp_path)) == train_model(*make_blobs())


X, Y = make_blobs(32)


@pytest.mark.parametrize(
    ("X", "Y", "error_type", "message"),
    [
        (X, np.append(Y[1:], -1), ValueError, "label -1"),
        (X, np.append(Y[1:], 3), ValueError, "label 3"),
        (X, np.append(Y[1:], 1.5), ValueError, r"1\.5"),
        (X, np.append(Y[1:], np.nan), ValueError, "nan"),
        (X, np.append(Y[1:], 2**32 + 1), ValueError, "4294967297"),
        (X, Y[:31], ValueError, r"\(31,\).*\(32, .\)|\(32, 4\).*\(31,\)"),
        (X, Y[:1], ValueError, r"\(1,\).*\(32, .\)|\(32, 4\).*\(1,\)"),
        (X, np.eye(4, dtype=int)[Y], ValueError, r"\(32, 4\)"),  # one-hot rows of the wrong width
        (X[:, :3], Y, ValueError, r"4\).*\(32, 3\)"),
        (X[:0], Y[:0], ValueError, "no rows"),
        ([[1, 2], [3]], [0, 1], ValueError, "rectangular"),
        (X.astype(str), Y, TypeError, "numbers"),
        (X * 1j, Y, TypeError, "complex"),
        (np.ma.masked_less(X, 0), Y, ValueError, "missing values"),
    ],
)
@pytest.mark.parametrize("interface", ["call", "epoch", "fit"])
def test_invalid_data_raises_and_changes_nothing(X, Y, error_type, message, interface):
    model = build_mlp()
    before = flatten_weights(model)
    calls = {
        "call": lambda: compile_training_step(model)(X, Y),
        "epoch": lambda: compile_training_step(model).epoch(X, Y, batch_size=32),
        "fit": lambda: nnlib.fit(model, X, Y),
    }
    with pytest.raises(error_type, match=message):
        calls[interface]()
    np.testing.assert_array_equal(flatten_weights(model), before)


def test_a_non_finite_manual_update_is_not_applied():
    w, best, x = pytensor.shared(np.float32(4), "w"), nnlib.shared(np.inf), T.scalar()
    step = nnlib.function([x], updates={w: T.sqrt(w - x), best: T.switch(x > 1, x, best)})
    step(0)
    with pytest.raises(FloatingPointError, match=r"Step 2 .*'w'"):
        step(3)
    assert (w.get_value(), best.get_value()) == (2, np.inf)
    evaluate_graph([], updates={w: np.inf})
    assert w.get_value() == np.inf


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda x, w: nnlib.function(x, x), TypeError, "list"),
        (lambda x, w: nnlib.function([w], w), TypeError, "symbolic"),
        (lambda x, w: nnlib.function([x, x], x), ValueError, "more than once"),
        (lambda x, w: nnlib.function([], x + w), ValueError, r"needs \[x\]"),
        (lambda x, w: nnlib.function([x], updates={x: x}), TypeError, "shared"),
        (lambda x, w: nnlib.function([x], updates={w: x.sum()}), TypeError, "cannot take"),
        (lambda x, w: nnlib.function([x], updates=[(w, x), (w, x)]), ValueError, "more than once"),
        (lambda x, w: nnlib.function([x], updates={w: x})([1, 2, 3]), ValueError, r"\(2,\).*\(3,\)"),
        (lambda x, w: nnlib.function([x], x, mode="JAX"), ValueError, "mode"),
        (lambda x, w: nnlib.function([x], x, device="tpu7"), ValueError, "tpu7"),
        (lambda x, w: nnlib.function([x], x, device="gpu:99"), ValueError, "no device 'gpu:99'"),
        (lambda x, w: nnlib.function([x], x)(), TypeError, "missing"),
        (lambda x, w: nnlib.function([x], x)([1], [2]), TypeError, "takes 1 inputs, but got 2"),
        (lambda x, w: nnlib.function([x], x)([1], z=2), TypeError, "'z'"),
        (lambda x, w: nnlib.function([x], x)(x), TypeError, "must be data"),
    ],
)
def test_invalid_arguments_raise(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call(T.vector("x"), nnlib.shared([1.0, 2.0]))


def test_structurally_equal_functions_have_independent_variables_and_constants():
    x, layers = T.matrix(), [Dense(4, 3), Dense(4, 3)]
    for layer in layers:
        for factor in (2.0, 3.0):
            result = nnlib.function([x], factor * layer(x), device="cpu")(draw_normal(2, 4))
            np.testing.assert_allclose(result, factor * draw_normal(2, 4) @ layer.W.get_value(), atol=1e-5)


def test_a_generator_advances_and_can_be_reseeded():
    rng, x = pytensor.shared(np.random.default_rng(0)), T.vector()
    noise = T.random.normal(3, 2, size=(x.shape[0] * 1000,), rng=rng, return_next_rng=True)[1]
    draw = nnlib.function([x], noise)
    first, second = draw([0, 0]), draw([0, 0])
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.15)
    assert (first != second).all()
    rng.set_value(np.random.default_rng(0))
    np.testing.assert_array_equal(draw.epoch(np.zeros(4), batch_size=2), [first, second])


def test_the_seed_determines_the_weights():
    code = """
        import nnlib, support
        nnlib.seed(3)
        model = support.build_mlp(dropout=0.3)
        nnlib.fit(model, *support.make_blobs(), batch_size=10, epochs=2, clip_norm=1, device="cpu")
        print(support.flatten_weights(model).tobytes().hex())
    """
    assert run_code(code, PYTHONHASHSEED="1") == run_code(code, PYTHONHASHSEED="2") != ""


def test_keyboard_interrupt_preserves_the_weights():
    output = run_code("""
        import signal, numpy as np, pytensor.tensor as T, nnlib
        a, b, x = nnlib.shared(np.zeros(100, "float32")), nnlib.shared(np.zeros((20, 3), "float32")), T.fvector()
        step = nnlib.function([x], updates={a: a + x.sum(), b: b + x.sum()})
        works = [lambda: step([1]), lambda: step.epoch(np.ones(50), batch_size=1)]
        for work in works:
            work()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for trial in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005 + trial * 1.7e-5)
                for _ in range(5000):
                    works[trial % 2]()
            except KeyboardInterrupt:
                pass
            assert a.get_value()[0] == b.get_value()[0, 0]
        print(a.get_value()[0] > 200)
    """)
    assert output == "True"


def test_bfloat16_rounds_only_matmul_operands():
    a, b, x = nnlib.shared(draw_normal(20, 30)), nnlib.shared(draw_normal(30, 20, seed=1)), T.tensor3()
    product, batched, total = nnlib.function([x], [a @ b, x @ b, a.sum()], precision="bfloat16")(draw_normal(2, 20, 30))
    rounded = [array.astype(jnp.bfloat16).astype("float32") for array in (a.get_value(), b.get_value())]
    assert (product.dtype, total) == (np.float32, pytest.approx(draw_normal(20, 30).sum(), abs=1e-4))
    np.testing.assert_allclose([product, batched[0]], [np.matmul(*rounded)] * 2, atol=1e-4)
    with pytest.raises(ValueError, match="float8"):
        nnlib.function([], a, precision="float8")


def test_running_statistics_are_updated_only_in_training():
    layer, x, calls = Dense(1, 1), T.matrix(), pytensor.shared(0)
    layer.mean = nnlib.shared(0.0, trainable=False)
    with pytest.warns(DeprecationWarning, match="default_update"):
        layer.mean.default_update, calls.default_update = x.mean().astype("float32"), calls + 1
    cost = (layer(x) - layer.mean + calls).sum()
    nnlib.function([x], cost, allow_input_downcast=True)([[5]])
    assert (layer.mean.get_value(), calls.get_value()) == (0, 1)
    nnlib.function([x], updates={layer.b: layer.b - T.grad(cost, layer.b) * cost})([[5]])
    assert layer.mean.get_value() == 5


@pytest.mark.parametrize("mode", ["FAST_RUN", pytensor.Mode("py", None)], ids=["name", "object"])
def test_theanos_mode_and_borrow_are_accepted(mode):
    weights = nnlib.shared(value=np.arange(3.0), name="W", borrow=True)

    assert nnlib.function([], weights.sum(), mode=mode)() == 3


def test_a_debugging_mode_raises():
    with pytest.raises(ValueError, match="cannot run mode='NanGuardMode'"):
        nnlib.function([], mode="NanGuardMode")
