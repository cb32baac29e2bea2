"""Tests of multi-device training, and of multi-process training on loopback. `worker.py` is the training script."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytensor.tensor as T
import pytest
from support import draw_normal, flatten_weights, run_python

import nnlib
from nnlib import layers

pytestmark = pytest.mark.multicore

WORKER = Path(__file__).with_name("worker.py")
ON_CPU = {"JAX_PLATFORMS": "cpu"}


def test_multi_device_results_match_single_device_results():
    result = run_python(WORKER, "compare", JAX_NUM_CPU_DEVICES="3", **ON_CPU)
    assert result.stdout.split() == ["train_classifier", "train_language_model", "run_single_steps"]
    assert result.stderr.count("nnlib trains on 3 x cpu") == 1


def mock_platform(monkeypatch, platform):
    """Patch the runtime to select the lowerings for `platform`, while running on the CPU."""
    from nnlib.runtime import compiled_function, devices, epoch

    placement = devices.Placement(tuple(jax.devices("cpu")[:1]))
    placement.platform = platform
    monkeypatch.setattr(compiled_function, "find_placement", lambda *_: placement)
    monkeypatch.setattr(epoch, "_MAX_CHUNK_STEPS", 2)
    nnlib.seed(0)


@pytest.mark.parametrize("scenario", ["cached", "too large", "changed by a callback"])
def test_fit_caches_data_on_a_gpu_only_if_it_is_small_and_constant(monkeypatch, scenario):
    from nnlib.runtime import epoch, inputs

    gather, results, on_host = inputs.InputConverter.gather_chunk, [], []
    monkeypatch.setattr(
        inputs.InputConverter, "gather_chunk", lambda *arguments: on_host.append(1) or gather(*arguments)
    )
    monkeypatch.setattr(epoch, "_DEVICE_CACHE_BYTES", 100 if scenario == "too large" else 10**6)
    for platform in ("cpu", "gpu"):
        mock_platform(monkeypatch, platform)
        on_host.clear()
        X, Y = draw_normal(23, 4, dtype="float64"), np.arange(23) % 3
        callbacks = [lambda _, X=X: np.negative(X, out=X)] if scenario == "changed by a callback" else []
        history = nnlib.fit(layers.Logistic(4, 3), X, Y, batch_size=4, epochs=3, validation=(X, Y), callbacks=callbacks)
        results.append(history["loss"] + history["val_loss"])
    np.testing.assert_allclose(*results, rtol=1e-6)
    assert bool(on_host) == (scenario != "cached")


def test_gpu_code_paths_match_cpu_code_paths(monkeypatch):
    results, ids = [], np.arange(23 * 6).reshape(23, 6) ** 2 % 9
    for platform in ("cpu", "gpu"):
        mock_platform(monkeypatch, platform)
        body = layers.Conv1D(4, 4, 2, stride=2), layers.MaxPool1D(), layers.GRU(4, 4), layers.LastStep()
        model = layers.Sequential(layers.Embedding(9, 4), *body, layers.Logistic(4, 300))
        nnlib.fit(model, ids, ids[:, 0], optimizer=nnlib.optimizers.sgd, batch_size=1, epochs=2, progress=False)
        results.append(flatten_weights(model))
    np.testing.assert_allclose(*results, atol=1e-5)


def parse_epochs(output):
    return [int(line) for line in output.splitlines() if line.isdecimal()]


@contextmanager
def start_workers(directory, epochs, launcher, monkeypatch):
    """Start two worker processes, with the rank arguments or environment variables that `launcher` specifies."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            uses_rank_arguments, slurm_environment = (
                launcher == "hand",
                {**slurm, "SLURM_PROCID": rank, "JAX_COORDINATOR_ADDRESS": address},
            )
            for name, setting in (ON_CPU | ({} if uses_rank_arguments else slurm_environment)).items():
                monkeypatch.setenv(name, setting)
            command = [
                sys.executable,
                WORKER,
                "join",
                directory,
                str(epochs),
                *([address, "2", rank] if uses_rank_arguments else []),
            ]
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
            stack.callback(processes[-1].kill)
        yield processes


def test_processes_train_one_model_stop_when_one_is_killed_and_resume(tmp_path, monkeypatch):
    with start_workers(tmp_path, 10**6, "hand", monkeypatch) as (first, second):
        assert "3\n" in iter(first.stdout.readline, "")
        second.kill()
        assert first.wait(timeout=120) != 0
        completed_epochs = max([3, *parse_epochs(first.stdout.read())])
    with start_workers(tmp_path, completed_epochs + 2, "slurm", monkeypatch) as processes:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
        assert parse_epochs(processes[1].stdout.read())[0] in (completed_epochs, completed_epochs + 1)
    for directory in (tmp_path, tmp_path / "alone"):
        run_python(WORKER, "alone", directory, completed_epochs + 4)
    resumed, single_process_weights = (
        flatten_weights(nnlib.load(directory / "run")) for directory in (tmp_path, tmp_path / "alone")
    )
    np.testing.assert_allclose(resumed, single_process_weights, atol=1e-4)


@pytest.mark.parametrize("devices", [1000, 0, [], ["cpu", "cpu"], ["gpu:99"]], ids=str)
def test_unavailable_devices_raise(devices):
    with pytest.raises(ValueError, match="device"):
        nnlib.function([], T.zeros(()), devices=devices)


def test_an_unknown_string_for_devices_raises():
    with pytest.raises(TypeError, match="devices"):
        nnlib.function([], T.zeros(()), devices="some")


def test_out_of_memory_raises_and_keeps_the_weights():
    w, x = nnlib.shared(1.0), T.fvector()
    outer = T.exp(w * x[:, None] + x)
    step = nnlib.function([x], updates={w: w + (outer @ outer).mean()})
    step([-100.0])
    with pytest.raises(MemoryError, match="smaller batch"):
        step(np.zeros(10**7, "float32"))
    assert w.get_value() == 1
    step([0.0])
    assert w.get_value() == 2
