"""Update rules, gradient clipping and learning-rate schedules.

Every rule is `rule(params, grads, **settings)` and returns an updates dictionary for `nnlib.function`.
"""

from nnlib.optimizers.accumulation import accumulated, averaged
from nnlib.optimizers.clipping import clip_by_global_norm, clip_by_value
from nnlib.optimizers.groups import by_group
from nnlib.optimizers.rules import adadelta, adagrad, adam, adamw, muon, rmsprop, sgd
from nnlib.optimizers.schedules import cosine_decay, exponential_decay, linear_decay, one_cycle, step_decay, warmup
from nnlib.optimizers.updates import Updates, make_updates

__all__ = [
    "Updates",
    "accumulated",
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "averaged",
    "by_group",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "linear_decay",
    "make_updates",
    "muon",
    "one_cycle",
    "rmsprop",
    "sgd",
    "step_decay",
    "warmup",
]
