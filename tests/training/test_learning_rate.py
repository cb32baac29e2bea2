from functools import partial

import numpy as np
import pytest

import nnlib
from nnlib.layers import Dense
from nnlib.optimizers import by_group, cosine_decay, sgd, step_decay
from nnlib.training import steps

ONES = np.ones((1, 1), "float32")


def train_bias(**settings):
    """Train a `Dense` layer with `settings`, by default for two steps with gradient 1, and return its bias."""
    model = Dense(1, 1)
    nnlib.fit(
        model, ONES, ONES, loss=lambda output, y: (output - y).mean(), **{"optimizer": sgd, "epochs": 2, **settings}
    )
    return model.b.get_value().item()


@pytest.mark.parametrize(("rate", "expected"), [(0.25, -0.5), (nnlib.shared(2.0), -4), (step_decay(1, 1, 0.5), -1.5)])
def test_the_rate_is_a_number_a_variable_or_a_schedule(rate, expected):
    assert train_bias(learning_rate=rate) == expected


def test_the_rate_combines_with_other_settings_of_the_rule():
    assert train_bias(learning_rate=1, optimizer=partial(sgd, momentum=0.5)) == -2.5


@pytest.mark.parametrize("optimizer", [partial(sgd, learning_rate=1), by_group(sgd, {}), lambda p, g: sgd(p, g, 1)])
def test_an_optimizer_with_its_own_rate_raises(optimizer):
    with pytest.raises(ValueError, match=r"learning_rate is 0\.5, but optimizer"):
        train_bias(learning_rate=0.5, optimizer=optimizer)


def test_fits_with_other_rates_and_weights_share_a_program(monkeypatch):
    functions = []

    def record_function(*arguments, **options):
        functions.append(nnlib.function(*arguments, **options))
        return functions[-1]

    monkeypatch.setattr(steps, "function", record_function)

    for value in (1, 0.25):
        train_bias(learning_rate=value, sample_weight=[float(value)], class_weight={1: value})

    assert functions[0].program is functions[1].program


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.25), (step_decay(1, 1, 0.5), cosine_decay(1, 9))])
def test_a_checkpoint_rejects_another_rate(tmp_path, first, second):
    train_bias(learning_rate=first, checkpoint=tmp_path / "run")

    with pytest.raises(ValueError, match="whose learning_rate was"):
        train_bias(learning_rate=second, checkpoint=tmp_path / "run")


def test_a_checkpoint_resumes_with_an_equal_schedule(tmp_path):
    train_bias(learning_rate=step_decay(1, 1, 0.5), epochs=1, checkpoint=tmp_path / "run")

    assert train_bias(learning_rate=step_decay(1, 1, 0.5), checkpoint=tmp_path / "run") == -1.5
