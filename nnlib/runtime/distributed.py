"""Initialization of JAX's distributed runtime for multi-process training."""

import os

import jax
from jax._src.clusters import ClusterEnv

_HEARTBEAT_TIMEOUT_SECONDS = 30  # a process that sends no heartbeat within this timeout is considered failed
_START_TIMEOUT_SECONDS = 300


def _detect_coordinator(process_count: int | None, rank: int | None) -> str | None:
    """Detect the coordinator's "host:port" from the launcher's environment variables. JAX has no public equivalent."""
    detect_settings = ClusterEnv.auto_detect_unset_distributed_params
    return detect_settings(None, process_count, rank, None, None, _START_TIMEOUT_SECONDS)[0]


def connect_processes(coordinator: str | None, process_count: int | None, rank: int | None) -> int:
    """Initialize `jax.distributed` for `nnlib.join`, and return the rank of this process."""
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS") or _detect_coordinator(process_count, rank)
    if coordinator is None:
        raise ValueError("join needs coordinator, processes and rank, because it found no launcher such as Slurm.")
    host, _, port = str(coordinator).rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"coordinator must have the form 'host:port', but is {coordinator!r}.")
    jax.config.update("jax_enable_preemption_service", False)  # its signal handler would suppress SIGTERM
    jax.distributed.initialize(
        coordinator,
        process_count,
        rank,
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
        initialization_timeout=_START_TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
    )
    return jax.process_index()
