"""Evaluation metrics for generated poems and held-out corpus poems."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from nnlib._utils.files import PathLike
from nnlib._utils.validation import check_int
from nnlib.poetry.checking import find_violations
from nnlib.poetry.forms import Form
from nnlib.poetry.poet import Poet, to_poet, write_poems
from nnlib.poetry.prosody import load_prosody
from nnlib.poetry.report import match_form
from nnlib.poetry.rhyme_books import ANY_TONE
from nnlib.poetry.training_data import split_poems
from nnlib.poetry.tunes import Catalog, Tune, build_regulated_tunes
from nnlib.poetry.verse import Clause, is_ideograph, join_clauses, parse_poem, split_clauses

type Poems = Sequence[tuple[Tune, list[Clause]]]

MAX_RARE_POEM_COUNT = 9  # the maximum number of ci training poems for a tune to be classified as rare
MIN_COPY_LENGTH = 5
MAX_BIGRAM_COUNT = 5000  # the sample size is capped, because the fraction of distinct bigrams decreases with it


def _compute_mean(values: Sequence[bool]) -> float:
    return float(np.mean(values)) if values else np.nan


def _list_tone_results(text: str, form: Form, tones: str) -> list[bool]:
    """Return whether `text` satisfies `tones`, for each index at which `tones` is not `ANY_TONE`."""
    violations = find_violations(dict(enumerate(text)), form._replace(tones=tones, rhyme_sets=()), load_prosody())
    positions = {violation.position for violation in violations}
    return [index not in positions for index, tone in enumerate(tones) if tone != ANY_TONE]


def compute_metrics(poems: Poems, training_clauses: set[str]) -> dict[str, float]:
    """Return the metrics of `evaluate_poet`. The tone and rhyme metrics include only the `poems` that match a form."""
    tone_results: list[bool] = []
    book_tone_results: list[bool] = []
    rhyme_results = []
    for tune, clauses in poems:
        if match := match_form(clauses, tune.select_forms()):
            form, violations = match
            tone_results += _list_tone_results(join_clauses(clauses), form, form.tones)
            book_tone_results += _list_tone_results(join_clauses(clauses), form, form.book_tones or form.tones)
            rhyme_indices = set().union(*form.rhyme_sets)
            rhyme_results.append(rhyme_indices.isdisjoint(violation.position for violation in violations))
    texts = [clause.text for _, clauses in poems for clause in clauses]
    bigrams = [pair for text in texts for pair in pairwise(text) if all(map(is_ideograph, pair))]
    sample = [bigrams[index] for index in np.random.default_rng(0).permutation(len(bigrams))[:MAX_BIGRAM_COUNT]]
    return {
        "in_form": len(rhyme_results) / len(poems) if poems else np.nan,
        "tones": _compute_mean(tone_results),
        "book_tones": _compute_mean(book_tone_results),
        "rhymed": _compute_mean(rhyme_results),
        "distinct_bigrams": len(set(sample)) / len(sample) if sample else np.nan,
        "copied_clauses": _compute_mean([text in training_clauses for text in texts if len(text) >= MIN_COPY_LENGTH]),
    }


def _group_tunes(catalog: Catalog, tune_count: int) -> dict[str, list[Tune]]:
    regulated_tunes = build_regulated_tunes()
    tunes = [tune for name, tune in catalog.tunes.items() if name not in regulated_tunes]
    tunes.sort(key=lambda tune: -sum(tune.poem_counts))
    return {
        "common": tunes[:tune_count],
        "rare": [tune for tune in tunes if sum(tune.poem_counts) <= MAX_RARE_POEM_COUNT],
        "shi": list(regulated_tunes.values()),
    }


def evaluate_poet(
    poems: list[str],
    model: PathLike | Poet | None = None,
    *,
    other_poems: Iterable[str] = (),
    count: int = 200,
    tune_count: int = 25,
    seed: int = 0,
) -> dict[str, dict[str, float]]:
    """Measure the form, tones, rhymes and originality of generated poems and of held-out corpus poems.

    Parameters
    ----------
    poems : list of str
        The corpus that was passed to `train_poet`.
    model : path or Poet, optional
        As in `write_poems`.
    other_poems : list of str
        Additional training poems to search for copied clauses, such as the result of `nnlib.datasets.shi`.
    count : int
        The number of poems to generate for each row.
    tune_count : int
        The number of most frequent tunes in the "common" group. "rare" tunes have fewer than 10 ci training poems.
    seed : int
        The random seed.

    Returns
    -------
    dict
        For each row, such as "rare, generated" or "common, real", its "count" of poems and these fractions: "in_form",
        "tones", "book_tones", "rhymed", "distinct_bigrams" and "copied_clauses". A fraction with no samples is NaN.

    Examples
    --------
    >>> evaluate_poet(nnlib.datasets.song_ci())["rare, generated"]["rhymed"]  # doctest: +SKIP
    1.0
    """
    count = check_int("count", count)
    poet = to_poet(model)
    catalog = poet.get_catalog()
    training, validation, test = split_poems(poems)
    training_clauses = {clause.text for poem in [*training, *other_poems] for clause in parse_poem(poem)[1]}
    held_out = [(catalog.match_title(title), clauses) for title, clauses in map(parse_poem, validation + test)]
    rng = np.random.default_rng(check_int("seed", seed, minimum=0))
    rows: dict[str, Poems] = {}
    for group, tunes in _group_tunes(catalog, check_int("tune_count", tune_count)).items():
        names = [tune.name for tune in tunes]
        rows[f"{group}, real"] = [(tune, clauses) for tune, clauses in held_out if tune and tune.name in names]
        counts = Counter(np.resize(rng.permutation(names), count).tolist())
        for label in ["generated", "free"] if group == "common" else ["generated"]:
            rows[f"{group}, {label}"] = [
                (catalog.tunes[name], split_clauses(text))
                for name, poem_count in counts.items()
                for text in write_poems(
                    name, poem_count, free=label == "free", seed=int(rng.integers(2**31)), model=poet
                )
            ]
    return {label: {"count": len(row)} | compute_metrics(row, training_clauses) for label, row in rows.items() if row}
