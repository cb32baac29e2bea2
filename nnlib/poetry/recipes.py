"""The training recipes: each one's model, data, minibatches and optimizer."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pytensor.tensor as T

from nnlib.layers import LSTM
from nnlib.optimizers import adam, adamw, by_group, linear_decay, muon, warmup
from nnlib.text import LanguageModel, Vocabulary

MIN_HINT_COUNT = 3  # occurrences in the training text, for a hint to enter the vocabulary


class Recipe(NamedTuple):
    """Without `embedding_rate`, Adam runs at the constant `rate`. With it, Muon runs, and both rates are peaks."""

    dim: int
    hidden_size: int
    layer_count: int
    dropout: float
    lane_count: int
    step_count: int
    epochs: int
    rate: float
    embedding_rate: float = 0.0
    weight_decay: float = 0.0
    weight_dropout: float = 0.0
    clip_norm: float = 1.0
    precision: str | None = "bfloat16"
    #: "required" hints precede every clause, and are targets. "optional" ones are in some poems, and only as inputs.
    hints: Literal["required", "optional"] | None = None
    shi_fraction: float = 0.0  # of `nnlib.datasets.shi()`, which is mixed with the corpus
    needs_base: bool = False
    is_tied: bool = True


RECIPES = {
    "classic": Recipe(128, 128, 3, 0.1, 3, 32, epochs=2, rate=0.001, clip_norm=5.0, precision=None, is_tied=False),
    "quick": Recipe(128, 192, 2, 0.0, 32, 64, epochs=2, rate=0.01, embedding_rate=0.03, weight_decay=0.05),
    "best": Recipe(256, 480, 2, 0.25, 64, 64, epochs=14, rate=0.006, embedding_rate=0.012, weight_decay=0.15),
}
RECIPES["long"] = RECIPES["best"]._replace(epochs=30, weight_dropout=0.25)
RECIPES["form"] = RECIPES["best"]._replace(
    epochs=2, rate=0.002, embedding_rate=0.008, hints="required", needs_base=True
)
RECIPES["pretrain"] = RECIPES["best"]._replace(
    dropout=0.05,
    lane_count=128,
    epochs=1,
    rate=0.003,
    embedding_rate=0.006,
    weight_decay=0.1,
    precision=None,
    hints="optional",
    shi_fraction=1.0,
)
RECIPES["ci"] = RECIPES["pretrain"]._replace(
    dropout=0.15, lane_count=64, epochs=2, rate=0.001, embedding_rate=0.0025, shi_fraction=0.012, needs_base=True
)
#: The recipe of `--fine-tune`, for a small corpus.
FINE_TUNING = RECIPES["best"]._replace(
    lane_count=16, epochs=4, rate=0.0002, embedding_rate=0.0, precision=None, hints="optional", needs_base=True
)


def build_classic_model(recipe: Recipe, vocabulary: Vocabulary, **settings: Any) -> LanguageModel:
    """Return the model of the classic recipe: an untied LSTM with no forget-gate bias."""
    recurrent_layer = partial(LSTM, forget_bias=0.0)
    return LanguageModel(vocabulary, *recipe[:3], recurrent=recurrent_layer, dropout=recipe.dropout, **settings)


def build_tied_model(recipe: Recipe, vocabulary: Vocabulary, **settings: Any) -> LanguageModel:
    """Return a model with tied input and output embeddings, and log token frequencies as its output bias."""
    recurrent_layer = partial(LSTM, weight_dropout=recipe.weight_dropout)
    model = LanguageModel(
        vocabulary, *recipe[:3], recurrent=recurrent_layer, tied=True, dropout=recipe.dropout, **settings
    )
    counts = np.asarray(vocabulary.counts) + 1
    model[-1].b.set_value(np.log(counts / counts.mean()).astype("float32"))
    return model


def extend_vocabulary(vocabulary: Vocabulary, token_counts: Counter[str]) -> Vocabulary:
    """Return `vocabulary` followed by those of `token_counts` that it lacks."""
    added = {token: count for token, count in token_counts.most_common() if token not in vocabulary}
    counts = [*np.asarray(vocabulary.counts), *added.values()]
    return Vocabulary([*vocabulary, *added], counts=counts, end=vocabulary.end)


def build_model_from_base(recipe: Recipe, vocabulary: Vocabulary, base: LanguageModel) -> LanguageModel:
    """Return a model with the sizes and weights of `base`. `vocabulary` starts with the tokens of `base`."""
    embedding: Any = base[0]
    recurrent_layer: Any = base[2]
    sizes = {"dim": embedding.dim, "hidden_size": recurrent_layer.n_hidden, "layer_count": recurrent_layer.n_layers}
    model = build_tied_model(recipe._replace(**sizes), vocabulary)
    if model.variables().keys() != base.variables().keys():
        raise ValueError("The base model must have tied embeddings, as every recipe but classic has.")
    for param, base_param in zip(model.params, base.params, strict=True):
        value = param.get_value()
        base_value = base_param.get_value()
        value[: len(base_value)] = base_value
        param.set_value(value)
    return model


def make_update_rule(recipe: Recipe, model: LanguageModel, step_count: int) -> Callable:
    """Return the update rule for a run of `step_count` steps."""
    if not recipe.embedding_rate:
        return partial(adam, learning_rate=recipe.rate)

    def make_schedule(peak: float) -> Callable:
        """Warm up, hold `peak` for the first 30% of the steps, and then decay linearly to zero."""
        decay = linear_decay(peak / 0.7, step_count)
        return warmup(lambda step: T.clip(decay(step), 0, peak), steps=min(30, 1 + step_count // 10))

    elementwise = partial(adamw, beta2=0.99)
    biases = tuple(param for param in model.params if param.ndim == 1)
    groups = {
        model[0]: partial(
            elementwise, learning_rate=make_schedule(recipe.embedding_rate), weight_decay=recipe.weight_decay / 2
        ),
        biases: partial(elementwise, learning_rate=make_schedule(recipe.rate), weight_decay=0.0),
    }
    return by_group(partial(muon, learning_rate=make_schedule(recipe.rate), weight_decay=recipe.weight_decay), groups)
