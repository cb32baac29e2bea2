"""Form-constrained poem generation with a language model."""

from collections.abc import Iterator
from functools import cache
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from nnlib._utils.files import PathLike
from nnlib._utils.validation import check_choice, check_int, check_non_negative
from nnlib.poetry.constraints import PoemConstraint
from nnlib.poetry.corpus_forms import CorpusTunes
from nnlib.poetry.hints import is_hint, predicts_hints
from nnlib.poetry.layout import split_poems_at_titles
from nnlib.poetry.rhyme_books import PINGSHUI
from nnlib.poetry.rhyme_systems import ClassicalRhymes, ModernRhymes, RhymeSystem
from nnlib.poetry.themes import Theme, split_keywords
from nnlib.poetry.tunes import Catalog, Tune, load_catalog
from nnlib.poetry.user_text import UserText, normalize_placeholders
from nnlib.poetry.verse import is_ideograph, simplify_unknown_characters
from nnlib.random import get_entropy
from nnlib.saving import load
from nnlib.text import LanguageModel

MODEL_DIRECTORY = Path(__file__).parent / "model"
TEMPERATURE = 0.7
CANDIDATE_COUNT = 16
#: The candidate count for an acrostic or template. Candidates are weighted by the probability of the next
#: user-supplied character, so a larger count improves the lookahead.
LOOKAHEAD_CANDIDATE_COUNT = 96
MAX_TOKEN_COUNT = 400  # the maximum length of an unconstrained poem
MAX_USER_TEXT_LENGTH = 2000
_FREE_BATCH_SIZE = 64


class Poet:
    """A language model and the tunes of its training corpus. Pass a `Poet` to `write_poems` to avoid reloading.

    Parameters
    ----------
    model : LanguageModel
        A character-level model, trained on poems with their titles.
    corpus : CorpusTunes
        The contents of `tunes.json` in the model's directory.

    Examples
    --------
    >>> len(Poet.load().model.vocabulary) > 5000
    True
    """

    def __init__(self, model: LanguageModel, corpus: CorpusTunes) -> None:
        self.model = model
        self.corpus = corpus
        self._vocabulary = model.vocabulary
        self._is_reduplicable = np.isin(self._vocabulary.tokens, list(corpus.reduplicated_characters))
        self._get_rhyme_system = cache(self._build_rhyme_system)

    @classmethod
    def load(cls, directory: PathLike | None = None) -> "Poet":
        """Load a model directory.

        Parameters
        ----------
        directory : path, optional
            The output directory of `train_poet`. By default the bundled model is loaded.

        Returns
        -------
        Poet
            The loaded model and its tunes.
        """
        path = MODEL_DIRECTORY if directory is None else Path(directory).expanduser()
        model = load(path / "model.safetensors")
        if not isinstance(model, LanguageModel):
            raise ValueError(f"{path / 'model.safetensors'} has a {type(model).__name__}, not a language model.")
        return cls(model, CorpusTunes.load(path / "tunes.json"))

    def get_catalog(self, rhyme: str = "classical") -> Catalog:
        return load_catalog().add_corpus_tunes(self.corpus, is_preferred=rhyme == "modern")

    def _build_rhyme_system(self, rhyme: str) -> RhymeSystem:
        return (ClassicalRhymes if rhyme == "classical" else ModernRhymes)(self._vocabulary, self.corpus)

    def iter_poems(
        self,
        tune: Tune,
        count: int,
        rng: np.random.Generator,
        user_text: UserText = UserText(),
        theme: str = "",
        rhyme: str = "classical",
        variant: int | None = None,
        temperature: float = TEMPERATURE,
        candidate_count: int | None = None,
    ) -> Iterator[str]:
        keywords = split_keywords(self._normalize_text(theme)) if theme else []
        has_later_text = bool(user_text.acrostic or user_text.template)
        for _ in range(count):
            constraint = self._build_constraint(tune, user_text, rhyme, variant, rng)
            ids = self.model.generate_guided(
                self._make_prompt(tune.name),
                len(constraint.slots),
                constraint.get_allowed_tokens,
                candidate_count or (LOOKAHEAD_CANDIDATE_COUNT if has_later_text else CANDIDATE_COUNT),
                bias=Theme(keywords, self._vocabulary, constraint.character_count).get_bias if keywords else None,
                temperature=temperature,
                seed=int(rng.integers(2**31)),
            )
            yield constraint.decode_ids(ids)

    def _build_constraint(
        self, tune: Tune, user_text: UserText, rhyme: str, variant: int | None, rng: np.random.Generator
    ) -> PoemConstraint:
        system = self._get_rhyme_system(rhyme)
        user_text = UserText(*map(self._normalize_text, user_text))
        forms = [system.adapt_form(form) for form in tune.select_forms(variant)]
        placements = user_text.choose_form(tune.name, forms, system.fit_characters)
        form, characters = placements[rng.integers(len(placements)) if forms[0].book == PINGSHUI else 0]
        form = user_text.apply_punctuation(form)
        rhymes = system.choose_rhymes(tune.name, form, characters, rng)
        return PoemConstraint(form, characters, rhymes, system, self._is_reduplicable)

    def iter_free_poems(
        self, name: str, count: int, rng: np.random.Generator, start: str = "", temperature: float = TEMPERATURE
    ) -> Iterator[str]:
        start = self._normalize_text(start)
        opening = list(start)
        # In this model's training data, hint tokens precede every clause.
        if start and predicts_hints(self._vocabulary):
            tune = self.get_catalog("modern").find_tune(name)
            slots = self._build_constraint(tune, UserText(start), "modern", None, rng).slots
            opening = [slot.token or "" for slot in takewhile(lambda slot: slot.token, slots)]
            start = "".join(filterfalse(is_hint, opening))
        prompt = [*self._make_prompt(name), *(token for token in opening if token in self._vocabulary)]
        banned_tokens = [
            token
            for token in self._vocabulary
            if not (is_ideograph(token) or is_hint(token) or token in "，。、；？！,.?!\n")
        ]
        for first_index in range(0, count, _FREE_BATCH_SIZE):
            prompts = [prompt] * min(count - first_index, _FREE_BATCH_SIZE)
            seed = int(rng.integers(2**31))
            ids, _ = self.model.generate_ids(
                prompts, MAX_TOKEN_COUNT, temperature=temperature, banned=banned_tokens, seed=seed
            )
            for row in ids:
                text = "".join(filterfalse(is_hint, (self._vocabulary.tokens[token_id] for token_id in row)))
                yield (start + text).split("\n\n")[0].rstrip("\n")

    def _make_prompt(self, name: str) -> list[str]:
        title = self.corpus.by_name[name].title if name in self.corpus.by_name else name
        return [*"\n\n", *(character for character in title if character in self._vocabulary), "\n"]

    def _normalize_text(self, text: str) -> str:
        """Validate `text`, and simplify each character for which only the simplified form is in the vocabulary."""
        if others := [character for character in text if character.isalnum() and not is_ideograph(character)]:
            raise ValueError(f"A poem is written in Chinese characters, but {text[:40]} has {others[0]}.")
        return simplify_unknown_characters(text.strip(), self._vocabulary)


@cache
def _load_bundled_poet() -> Poet:
    return Poet.load()


def to_poet(model: PathLike | Poet | None) -> Poet:
    if isinstance(model, Poet):
        return model
    return _load_bundled_poet() if model is None else Poet.load(model)


def start_writing(
    tune: str,
    count: int = 1,
    *,
    start: str = "",
    acrostic: str = "",
    template: str = "",
    theme: str = "",
    rhyme: str = "classical",
    variant: int | None = None,
    temperature: float = TEMPERATURE,
    free: bool = False,
    seed: int | None = None,
    model: PathLike | Poet | None = None,
) -> tuple[str, Iterator[str]]:
    """Return the name of the tune, and an iterator that generates the poems. See `write_poems`."""
    count = check_int("count", count)
    check_choice("rhyme", rhyme, ["classical", "modern"])
    temperature = check_non_negative("temperature", temperature)
    texts = {"start": start, "acrostic": acrostic, "template": template, "theme": theme}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, but is {text!r}.")
        if len(text) > MAX_USER_TEXT_LENGTH:
            raise ValueError(f"{name} has {len(text)} characters, but the limit is {MAX_USER_TEXT_LENGTH}.")
    rng = np.random.default_rng(get_entropy(seed))
    poet = to_poet(model)
    catalog = poet.get_catalog("modern" if free else rhyme)
    if free:
        if options := [name for name, value in (texts | {"variant": variant}).items() if value and name != "start"]:
            raise ValueError(f"{options[0]} is a constraint, so it cannot be combined with free.")
        name = catalog.find_tune(tune).name if poet.corpus.by_name else tune
        return name, poet.iter_free_poems(name, count, rng, start, temperature)
    selected_tune = catalog.find_tune(tune)
    user_text = UserText(start, acrostic, normalize_placeholders(_strip_title(template, selected_tune, catalog)))
    return selected_tune.name, poet.iter_poems(selected_tune, count, rng, user_text, theme, rhyme, variant, temperature)


def _strip_title(template: str, tune: Tune, catalog: Catalog) -> str:
    """Return `template` without its first line, if that line is the title of `tune`."""
    if "\n" not in template.strip():
        return template
    (title_tune, lines), *others = split_poems_at_titles(template, catalog)
    if others:
        raise ValueError(f"The template must be one poem, but has {1 + len(others)}.")
    if title_tune and title_tune.name != tune.name:
        raise ValueError(f"The tune is {tune.name}, but the template has the title {title_tune.name}.")
    return "\n".join(lines)


def write_poems(
    tune: str,
    count: int = 1,
    *,
    start: str = "",
    acrostic: str = "",
    template: str = "",
    theme: str = "",
    rhyme: str = "classical",
    variant: int | None = None,
    temperature: float = TEMPERATURE,
    free: bool = False,
    seed: int | None = None,
    model: PathLike | Poet | None = None,
) -> list[str]:
    """Generate `count` ci or regulated shi in the form of `tune`.

    Parameters
    ----------
    tune : str
        Any name of a tune, in simplified or traditional characters, or one of 五绝, 七绝, 五律 and 七律.
    count : int
        The number of poems.
    start : str
        The opening text. Its punctuation must be at clause boundaries.
    acrostic : str
        The first character of each line.
    template : str
        A poem or a prefix of a poem, with □ or _ for each character to generate. The other characters are preserved.
    theme : str
        Keywords that condition the entire poem, separated by spaces or punctuation.
    rhyme : {"classical", "modern"}
        "classical" follows the tone pattern and the rhyme books. "modern" rhymes by pinyin, and ignores tones.
    variant : int, optional
        The 1-based number of the tune's form. The default is the highest-ranked form that matches the supplied text.
    temperature : float
        The divisor of the logits. Lower values produce more predictable text.
    free : bool
        Whether to sample without form and rhyme constraints.
    seed : int, optional
        The random seed. By default it is drawn from nnlib's global generator.
    model : path or Poet, optional
        The output directory of `train_poet`, or a `Poet` instance. By default the bundled model is used.

    Returns
    -------
    list of str
        The poems, without their title.

    Examples
    --------
    >>> (poem,) = write_poems("五绝", start="白日依山尽，", seed=0)
    >>> poem[:6], len(poem)
    ('白日依山尽，', 25)
    """
    texts: dict[str, Any] = {"start": start, "acrostic": acrostic, "template": template, "theme": theme}
    settings: dict[str, Any] = {"rhyme": rhyme, "variant": variant, "temperature": temperature, "free": free}
    return list(start_writing(tune, count, seed=seed, model=model, **(settings | texts))[1])
