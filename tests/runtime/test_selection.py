"""Tests of the selector on a CPU, with real implementations and mocks that crash, hang or return incorrect values."""

import ctypes
import json
import logging
import os
import time
from collections import defaultdict

import jax
import numpy as np
import pytensor.tensor as T
import pytest
from recurrences import assert_close, compute_recurrence_results
from support import draw_normal, run_code

import nnlib
from nnlib.layers import GRU, LSTM, RNN
from nnlib.ops.attention import compute_attention
from nnlib.runtime.lowerings import attention, recurrence
from nnlib.runtime.lowerings.fused import is_always_applicable, run_inner_graph
from nnlib.runtime.lru import SizeLimitedCache
from nnlib.runtime.program import Program
from nnlib.runtime.selection import selector, trial
from nnlib.runtime.selection.interface import Implementation


def run_with_delay(op, trace, inputs):
    jax.debug.callback(lambda: time.sleep(0.02))
    return run_inner_graph(op, trace, inputs)


def crash_process(op, trace, inputs):
    ctypes.string_at(0)


def hang_process(op, trace, inputs):
    time.sleep(600)


def scale_first_output(op, trace, inputs):
    first, *other_outputs = run_inner_graph(op, trace, inputs)
    return [first * 1.1, *other_outputs]


def make_implementation(forward=run_inner_graph, backward=run_inner_graph):
    return Implementation(forward, backward, is_always_applicable)


def reset_process_state(monkeypatch):
    """Clear the in-memory caches, to simulate a new process."""
    monkeypatch.setattr(Program, "_programs", SizeLimitedCache(2**28))
    monkeypatch.setattr(selector, "_choices", {})
    monkeypatch.setattr(selector, "_elapsed_seconds", defaultdict(float))


@pytest.fixture(autouse=True)
def _cpu_trials(monkeypatch, tmp_path):
    monkeypatch.setenv("NNLIB_CACHE", str(tmp_path))
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "fastest")
    monkeypatch.setattr(selector, "TRIAL_PLATFORMS", {"cpu"})
    reset_process_state(monkeypatch)


@pytest.fixture
def trials(monkeypatch):
    """Mock `run_trial` with timings in which "unrolled" is fastest, and return a list that records each `problem`."""
    problems = []

    def run_trial(operation, problem, names, device):
        problems.append(problem)
        return {"xla": 2.0, "unrolled": 1.0}, {}

    monkeypatch.setattr(selector, "run_trial", run_trial)
    return problems


@pytest.fixture
def unroll_counts(monkeypatch):
    """Return a list that records the `unroll` argument of each `jax.lax.scan` call."""
    counts = []
    scan = jax.lax.scan

    def record_scan(*args, unroll, **kwargs):
        counts.append(unroll)
        return scan(*args, unroll=unroll, **kwargs)

    monkeypatch.setattr(jax.lax, "scan", record_scan)
    return counts


def build_gradient_function(layer):
    x = T.ftensor3()
    return nnlib.function([x], T.grad(T.sin(layer(x)).sum(), x), device="cpu")


def run_steps(function, step_count, batch_size=2, length=3):
    return function.epoch(draw_normal(step_count * batch_size, length, 2), batch_size=batch_size)


def read_records(directory):
    return [json.loads(path.read_text()) for path in directory.glob("implementations/*.json")]


def test_the_real_implementations_are_checked_and_timed(monkeypatch, tmp_path):
    layer = GRU(2, 4)

    actual = run_steps(build_gradient_function(layer), 2)

    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "xla")
    expected = run_steps(build_gradient_function(layer), 2)
    (record,) = read_records(tmp_path)
    assert list(record["outcomes"]) == ["xla", "unrolled"]
    assert record["outcomes"][record["choice"]] == min(record["outcomes"].values()) > 0
    assert_close(actual, expected, 1e-5)


@pytest.mark.multicore
def test_trial_selects_the_fastest_correct_implementation(monkeypatch, tmp_path, caplog):
    implementations = {
        "xla": make_implementation(run_with_delay),
        "crashing": make_implementation(crash_process),
        "wrong_values": make_implementation(scale_first_output),
        "wrong_gradients": make_implementation(backward=scale_first_output),
        "correct": make_implementation(),
    }
    for name, implementation in implementations.items():
        monkeypatch.setitem(attention.ATTENTION.implementations, name, implementation)
    x = T.ftensor4()
    grad = T.grad(T.sin(compute_attention(x, x, x, None, None, causal=True)).sum(), x)

    nnlib.function([x], grad, device="cpu").epoch(draw_normal(100, 2, 3, 4), batch_size=1)

    (record,) = read_records(tmp_path)
    assert record["choice"] == "correct"
    assert "'crashing' is not used. It exited with code" in caplog.text
    assert "in result 0" in record["outcomes"]["wrong_values"]
    assert "in result 1" in record["outcomes"]["wrong_gradients"]


def test_an_implementation_that_hangs_is_killed_after_the_timeout(monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(recurrence.RECURRENCE.implementations, "unrolled", make_implementation(hang_process))
    workers = []
    wait_for_results = trial._Worker.wait_for_results

    def wait_with_short_timeout(worker):
        if workers:  # the reference worker has finished
            worker._deadline = time.monotonic() + 1
        workers.append(worker)
        return wait_for_results(worker)

    monkeypatch.setattr(trial._Worker, "wait_for_results", wait_with_short_timeout)

    run_steps(build_gradient_function(RNN(2, 4)), 1)

    assert [record["choice"] for record in read_records(tmp_path)] == ["xla"]
    assert "'unrolled' is not used. It timed out" in caplog.text
    with pytest.raises(ProcessLookupError):
        os.kill(workers[1]._process.pid, 0)


def test_a_trial_that_cannot_start_uses_the_reference_and_is_not_cached(monkeypatch, tmp_path, caplog):
    unpicklable = make_implementation(lambda *_: pytest.fail("An unverified implementation was used."))
    monkeypatch.setitem(recurrence.RECURRENCE.implementations, "unrolled", unpicklable)

    run_steps(build_gradient_function(RNN(2, 4)), 1)

    assert "could not be compared" in caplog.text
    assert read_records(tmp_path) == []


def test_trial_is_deferred_until_the_run_time_threshold(monkeypatch, trials, unroll_counts):
    """The estimated run time per time step is 30 µs."""
    monkeypatch.delenv("NNLIB_IMPLEMENTATION")
    function = build_gradient_function(RNN(2, 2, n_layers=2))

    run_steps(function, 45, length=1000)
    run_steps(function, 4, length=1001)
    assert trials == []
    assert set(unroll_counts) == {1}

    unroll_counts.clear()
    function(draw_normal(2, 1000, 2))
    assert len(trials) == 1
    assert min(unroll_counts) > 1


def test_similar_lengths_share_a_trial(trials):
    function = build_gradient_function(RNN(2, 4))

    for batch_size, length in [(3, 5), (3, 7), (3, 9), (4, 9)]:
        run_steps(function, 1, batch_size, length)

    assert [problem.shapes[0][:2] for problem in trials] == [(5, 3), (9, 3), (9, 4)]


def test_memory_critical_attention_excludes_the_reference_from_the_first_step(monkeypatch, tmp_path):
    monkeypatch.delenv("NNLIB_IMPLEMENTATION")
    monkeypatch.setattr(attention, "_CRITICAL_WEIGHT_COUNT", 16)
    monkeypatch.setitem(attention.ATTENTION.implementations, "cudnn", make_implementation())
    monkeypatch.setattr(selector, "run_trial", lambda *_: ({"xla": 1.0, "cudnn": 2.0}, {}))
    x = T.ftensor4()
    function = nnlib.function([x], compute_attention(x, x, x, None, None, causal=False), device="cpu")

    for length in (2, 4):
        function(draw_normal(1, 1, length, 2))

    assert [(record["shapes"][0][2], record["choice"]) for record in read_records(tmp_path)] == [(4, "cudnn")]


def test_a_trial_that_ran_out_of_memory_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(selector, "run_trial", lambda *_: ({"xla": 1.0}, {"unrolled": "RESOURCE_EXHAUSTED"}))

    run_steps(build_gradient_function(RNN(2, 4)), 1)

    assert list(selector._choices.values()) == ["xla"]
    assert read_records(tmp_path) == []


def test_different_cells_run_separate_trials(trials):
    for activation in ("tanh", "relu"):
        run_steps(build_gradient_function(RNN(2, 4, activation=activation)), 1)

    assert len(trials) == 2


def test_another_process_uses_the_cached_choice_from_its_first_step(trials):
    run_steps(build_gradient_function(LSTM(2, 4)), 1)
    code = """
        import numpy as np, pytensor.tensor as T, nnlib
        from nnlib.runtime.selection import selector
        selector.TRIAL_PLATFORMS = {"cpu"}
        x = T.ftensor3()
        nnlib.function([x], T.grad(nnlib.layers.LSTM(2, 4)(x).sum(), x), device="cpu")(np.ones((2, 3, 2)))
        print(*selector._choices.values())
    """

    assert run_code(code, PYTHONHASHSEED="7", NNLIB_IMPLEMENTATION="") == "unrolled"


def test_a_corrupt_cache_file_is_replaced(monkeypatch, tmp_path, trials):
    run_steps(build_gradient_function(RNN(2, 4)), 1)
    (path,) = tmp_path.glob("implementations/*.json")
    path.write_text('{"choice": "unro')
    reset_process_state(monkeypatch)

    run_steps(build_gradient_function(RNN(2, 4)), 1)

    assert len(trials) == 2
    assert json.loads(path.read_text())["choice"] == "unrolled"


def test_the_setting_forces_an_implementation_with_the_same_results(monkeypatch, unroll_counts):
    expected = compute_recurrence_results("custom", 3, 19, 4, device="cpu")
    unroll_counts.clear()
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "unrolled")

    actual = compute_recurrence_results("custom", 3, 19, 4, device="cpu")

    assert min(unroll_counts) > 1
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-5)


def test_inapplicable_forced_implementation_falls_back_with_a_warning(monkeypatch, caplog, trials):
    layer = GRU(2, 4)
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "xla")
    expected = run_steps(build_gradient_function(layer), 1)
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "cudnn")

    with caplog.at_level(logging.WARNING):
        actual = run_steps(build_gradient_function(layer), 1)

    assert "NNLIB_IMPLEMENTATION=cudnn does not apply to this recurrence" in caplog.text
    assert trials == []
    np.testing.assert_array_equal(actual, expected)


def test_unknown_implementation_raises_value_error(monkeypatch):
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "cuda")

    with pytest.raises(ValueError, match="xla, unrolled, cudnn, triton, fastest, but is 'cuda'"):
        nnlib.function([])
