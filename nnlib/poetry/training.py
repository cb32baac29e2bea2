"""Training a poet."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnlib import plots, random, vectors
from nnlib._utils.files import PathLike
from nnlib._utils.validation import check_choice, check_int
from nnlib.costs import logit_variance_penalty, softmax_cross_entropy
from nnlib.poetry import recipes
from nnlib.poetry.corpus_forms import CorpusTunes
from nnlib.poetry.hints import is_hint
from nnlib.poetry.poet import Poet
from nnlib.poetry.recipes import Recipe
from nnlib.poetry.training_data import iter_training_tokens, split_poems, tokenize_poems
from nnlib.poetry.verse import simplify_unknown_characters
from nnlib.saving import save
from nnlib.text import Lanes, LanguageModel, Vocabulary
from nnlib.training import EarlyStopping, Run, evaluate, fit

VOCABULARY_SIZE = 5000
MIN_STEPS_PER_EPOCH = 100  # a small corpus gets fewer lanes to reach this
_UNUSED_TOKEN_BIAS = -30.0  # for optional hints, which are never targets


def _get_text_mask(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    return np.array([not is_hint(token) for token in vocabulary])


def _make_evaluation_lanes(ids: NDArray) -> Lanes:
    return Lanes(ids, batch_size=min(1 + len(ids) // 5000, 16), steps=64)


def compute_character_loss(model: LanguageModel, poems: list[str], has_hints: bool = False) -> float:
    """Return the mean cross-entropy of the characters of `poems`. Hints are inputs only, so they do not count."""
    ids = model.vocabulary.encode(tokenize_poems(poems, has_hints))
    text_mask = _get_text_mask(model.vocabulary)
    loss = partial(softmax_cross_entropy, class_weights=text_mask)
    return evaluate(model, _make_evaluation_lanes(ids), loss=loss)["loss"] / text_mask[ids].mean()


def _build_vocabulary(recipe: Recipe, poems: list[str], token_counts: Counter[str], base: Poet | None) -> Vocabulary:
    if base:
        vocabulary = base.model.vocabulary
    else:
        counts = Counter(tokenize_poems(poems, False)) if recipe.hints else token_counts
        vocabulary = Vocabulary.from_counts(counts, VOCABULARY_SIZE, end="\n\n")
    hint_counts = {token: count for token, count in token_counts.items() if is_hint(token)}
    frequent_hints = Counter({hint: count for hint, count in hint_counts.items() if count >= recipes.MIN_HINT_COUNT})
    return recipes.extend_vocabulary(vocabulary, frequent_hints)


def _build_model(
    recipe: Recipe, vocabulary: Vocabulary, base: Poet | None, embedding: PathLike | None
) -> LanguageModel:
    settings = {}
    if embedding:
        word_vectors = vectors.load(Path(embedding) / "vectors.txt")
        if word_vectors.dim != recipe.dim:
            raise ValueError(f"The vectors have {word_vectors.dim} dimensions. Make them with --dim {recipe.dim}.")
        settings["W"] = word_vectors.embedding(vocabulary).W
    if base:
        model = recipes.build_model_from_base(recipe, vocabulary, base.model)
    elif recipe.is_tied:
        model = recipes.build_tied_model(recipe, vocabulary, **settings)
    else:
        model = recipes.build_classic_model(recipe, vocabulary, **settings)
    if recipe.hints == "optional":
        bias = model[-1].b
        bias.set_value(np.where(_get_text_mask(vocabulary), bias.get_value(), np.float32(_UNUSED_TOKEN_BIAS)))
    return model


def _select_recipe(name: str | None, fine_tune: bool, base: PathLike | None, embedding: PathLike | None) -> Recipe:
    if fine_tune and name:
        raise ValueError(f"Fine-tuning has its own recipe, so it cannot be combined with the recipe {name}.")
    recipe = (
        recipes.FINE_TUNING
        if fine_tune
        else recipes.RECIPES[check_choice("recipe", name or "quick", [*recipes.RECIPES])]
    )
    if recipe.needs_base and not base and not fine_tune:
        raise ValueError(f"The recipe {name} continues from a trained model. Pass its directory as the base.")
    if base and not recipe.hints:
        raise ValueError("Only fine-tuning and the recipes form, pretrain and ci take a base.")
    if embedding and (base or fine_tune):
        raise ValueError("A base model has its own embedding, so embedding cannot be combined with it.")
    return recipe


def train_poet(
    poems: list[str],
    directory: PathLike,
    recipe: str | None = None,
    *,
    fine_tune: bool = False,
    base: PathLike | None = None,
    embedding: PathLike | None = None,
    penalty: bool = True,
    epochs: int | None = None,
    max_steps: int | None = None,
    half: bool = False,
    seed: int = 0,
    log: Callable[[str], Any] = print,
) -> float:
    """Train a poet, or resume from the checkpoint in `directory`.

    Parameters
    ----------
    poems : list of str
        At least 20 poems, as `nnlib.datasets.song_ci` returns them. Of every 20, the last two are held out.
    directory : path
        The output directory, for `model.safetensors`, `tunes.json`, `checkpoint.safetensors` and `curves.png`.
    recipe : {"classic", "quick", "best", "long", "form", "pretrain", "ci"}, optional
        The model and its training. The default is "quick".
    fine_tune : bool
        Whether to adapt the bundled model, or `base`, to `poems`. The result keeps every tune, and has the weights of
        the epoch with the lowest validation loss.
    base : path, optional
        The directory of the model to start from.
    embedding : path, optional
        A directory with `vectors.txt`, which initializes the embedding.
    penalty : bool
        Whether the classic recipe adds its logit-variance penalty.
    epochs : int, optional
        The number of epochs. The default is that of the recipe.
    max_steps : int, optional
        The number of steps after which training stops. It does not change the learning-rate schedule.
    half : bool
        Whether to save the model in float16.
    seed : int
        The seed for nnlib's global generator and for the order of the poems.
    log : callable
        Receives the progress messages, which include a poem after each epoch.

    Returns
    -------
    float
        The test loss, in nats per character.

    Examples
    --------
    >>> train_poet(nnlib.datasets.song_ci("my_poems.txt"), "my_poet", fine_tune=True)  # doctest: +SKIP
    """
    settings = _select_recipe(recipe, fine_tune, base, embedding)
    epochs = settings.epochs if epochs is None else check_int("epochs", epochs)
    directory = Path(directory).expanduser()
    if base and Path(base).expanduser().resolve() == directory.resolve():
        raise ValueError(f"The output directory {directory} is that of the base model, which would be overwritten.")
    plots.learning_curves({"loss": [0.0]})  # raises before training if matplotlib is missing
    random.seed(seed)
    base_poet = Poet.load(base) if base or fine_tune else None
    if base_poet and fine_tune:
        poems = [simplify_unknown_characters(poem, base_poet.model.vocabulary) for poem in poems]
    training, validation, test = split_poems(poems)
    corpus = CorpusTunes.from_poems(training)
    log(f"{len(training)} poems to train on, {len(corpus.by_name)} tunes with enough of them for a form")
    title = next(iter(corpus.by_name), training[0].partition("\n")[0])
    if base_poet and fine_tune:
        corpus = base_poet.corpus.merge(corpus)

    tokens = list(iter_training_tokens(training, settings, seed))
    vocabulary = _build_vocabulary(settings, training, Counter(tokens), base_poet)
    model = _build_model(settings, vocabulary, base_poet, embedding)
    has_required_hints = settings.hints == "required"
    ids = vocabulary.encode(
        [token for token in tokens if has_required_hints or token in vocabulary or not is_hint(token)]
    )
    del tokens
    lane_count = np.clip(len(ids) // (settings.step_count * MIN_STEPS_PER_EPOCH), 1, settings.lane_count)
    batches = Lanes(ids, int(lane_count), settings.step_count)
    poet = Poet(model, corpus)

    def report_epoch(run: Run) -> None:
        losses = run.history["loss"][-1], run.history["val_loss"][-1]
        log("epoch {}   loss {:.4f}   validation loss {:.4f}".format(run.epoch, *losses))
        (poem,) = poet.iter_free_poems(title, 1, np.random.default_rng(run.epoch))
        log(f"\n{title}\n{poem}\n")
        plots.learning_curves(run.history).savefig(directory / "curves.png")

    text_loss = partial(softmax_cross_entropy, class_weights=_get_text_mask(vocabulary))
    fit(
        model,
        batches,
        optimizer=recipes.make_update_rule(settings, model, epochs * len(batches)),
        epochs=epochs,
        loss=text_loss if settings.hints == "optional" else None,
        penalty=logit_variance_penalty if penalty and not settings.is_tied else None,
        clip_norm=settings.clip_norm,
        precision=settings.precision,
        validation=_make_evaluation_lanes(vocabulary.encode(tokenize_poems(validation, has_required_hints))),
        callbacks=[report_epoch, *([EarlyStopping(patience=2)] if fine_tune else [])],
        max_steps=max_steps,
        checkpoint=directory / "checkpoint.safetensors",
    )
    save(model, directory / "model.safetensors", half=half)
    corpus.save(directory / "tunes.json")
    return compute_character_loss(model, test, has_required_hints)
