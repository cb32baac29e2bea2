import numpy as np
import optax
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib
from nnlib.optimizers import cosine_decay, exponential_decay, linear_decay, one_cycle, step_decay, warmup


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (step_decay(0.1, 7, 0.5), optax.exponential_decay(0.1, 7, 0.5, staircase=True)),
        (exponential_decay(0.1, 7, 0.5), optax.exponential_decay(0.1, 7, 0.5)),
        (linear_decay(0.1, 20, 0.02), optax.linear_schedule(0.1, 0.02, 20)),
        (cosine_decay(0.1, 20, 0.02), optax.cosine_decay_schedule(0.1, 20, 0.2)),
        (warmup(0.1, 5), optax.linear_schedule(0.02, 0.1, 4)),
        (
            warmup(cosine_decay(0.1, 20), 5),
            optax.join_schedules([optax.linear_schedule(0.02, 0.1, 4), optax.cosine_decay_schedule(0.1, 20)], [5]),
        ),
    ],
)
def test_schedules_match_optax_on_numbers_and_in_graphs(schedule, reference):
    steps, step = np.arange(30), T.lvector()
    expected = [float(reference(n)) for n in steps]
    np.testing.assert_allclose(schedule(steps), expected, atol=1e-7)
    np.testing.assert_allclose(nnlib.function([step], schedule(step))(steps), expected, atol=1e-7)


def test_a_schedule_with_zero_steps_raises():
    with pytest.raises(ValueError, match="steps"):
        cosine_decay(0.1, 0)


@pytest.mark.parametrize(
    ("settings", "torch_settings"),
    [
        ({}, {}),
        (
            {"warmup_fraction": 0.5, "initial": 0.01, "final": 0.002},
            {"pct_start": 0.5, "div_factor": 10, "final_div_factor": 5},
        ),
    ],
)
def test_one_cycle_matches_torch_on_numbers_and_in_graphs(torch, settings, torch_settings):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=23, **torch_settings)
    expected = []
    for _ in range(23):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    schedule = one_cycle(0.1, 23, **settings)
    step = T.lvector()

    np.testing.assert_allclose(schedule(range(23)), expected, rtol=1e-9)
    np.testing.assert_allclose(nnlib.function([step], schedule(step))(range(23)), expected, rtol=1e-9)


@given(st.integers(2, 50), st.floats(0, 0.99))
def test_one_cycle_is_bounded_and_stays_at_the_final_rate(steps, warmup_fraction):
    rates = one_cycle(1.0, steps, warmup_fraction=warmup_fraction, final=0.01)(range(steps + 2))

    assert ((rates >= 0.01) & (rates <= 1)).all()
    assert rates[steps - 1 :] == pytest.approx(0.01)


@pytest.mark.parametrize("settings", [{"steps": 1}, {"warmup_fraction": 1}, {"initial": 25}, {"final": -1}], ids=str)
def test_one_cycle_rejects_invalid_arguments(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} must"):
        one_cycle(0.1, **{"steps": 10} | settings)
