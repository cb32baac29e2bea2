"""Tests of `nnlib.join` in one child process, on loopback. test_devices.py tests multi-process training."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest

import nnlib


@pytest.fixture(params=["arguments", "slurm"])
def joined_process(request, monkeypatch):
    """Return a process that has called `nnlib.join`, and its coordinator's port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = {"JAX_PLATFORMS": "cpu"}
    arguments = f"127.0.0.1:{port}", 1, 0
    if request.param == "slurm":
        variables |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "JAX_COORDINATOR_PORT": str(port)}
        variables |= {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
        arguments = ()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    source = f"import nnlib, time; print(nnlib.join(*{arguments}), flush=True); time.sleep(120)"
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True) as process:
        assert "0\n" in process.stdout
        yield process, port
        process.kill()


def test_the_coordinator_listens_only_on_its_address_until_sigterm(joined_process):
    process, port = joined_process

    connections = psutil.Process(process.pid).net_connections()
    process.terminate()

    hosts = {
        connection.laddr.ip
        for connection in connections
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    }
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    assert process.wait(timeout=60) == -signal.SIGTERM


@pytest.mark.parametrize("coordinator", ["localhost", ":5000", "localhost:http", 5000])
def test_a_coordinator_without_host_and_port_is_rejected(coordinator):
    with pytest.raises(ValueError, match="'host:port'"):
        nnlib.join(coordinator, 2, 0)
