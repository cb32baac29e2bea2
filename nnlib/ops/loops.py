"""Construction of the scans inside fused operations."""

from collections.abc import Callable, Sequence

import pytensor
from pytensor.tensor import TensorVariable as Tensor


def build_scan(
    run_step: Callable[..., list[Tensor]],
    sequences: list[Tensor],
    initial_state: list[Tensor],
    output_count: int,
    non_sequences: Sequence[Tensor] = (),
    backwards: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the history of each state, including its initial value, and the `output_count` non-recurrent outputs."""
    outputs = pytensor.scan(
        run_step,
        sequences,
        [*initial_state, *(None for _ in range(output_count))],
        list(non_sequences),
        go_backwards=backwards,
        return_list=True,
        return_updates=False,
    )
    state_count = len(initial_state)
    return [states.owner.inputs[0] for states in outputs[:state_count]], outputs[state_count:]
