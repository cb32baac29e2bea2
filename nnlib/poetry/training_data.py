"""Splitting a corpus into training, validation and test sets, and tokenizing it for a `Recipe`."""

from collections.abc import Iterator

import numpy as np

from nnlib.datasets import shi
from nnlib.poetry.hints import insert_hints, label_classical_rhymes, label_modern_rhymes
from nnlib.poetry.recipes import Recipe

MIN_POEM_COUNT = 20
#: The probabilities of no hints, classical hints and modern hints, for a corpus poem and for a shi, if
#: `recipe.hints` is "optional".
CORPUS_HINT_PROBABILITIES = (0.55, 0.37, 0.08)
SHI_HINT_PROBABILITIES = (0.75, 0.22, 0.03)
_RHYME_LABELLERS = (None, label_classical_rhymes, label_modern_rhymes)
POEM_END = ("\n", "\n")


def split_poems(poems: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Split `poems` into training, validation and test sets. The last two of every 20 poems are held out."""
    if len(poems) < MIN_POEM_COUNT:
        raise ValueError(
            f"Training needs {MIN_POEM_COUNT} poems or more, but there are {len(poems)}. "
            "Each is a title line and then its text, with a blank line after it."
        )
    return [poem for index, poem in enumerate(poems) if index % 20 < 18], poems[18::20], poems[19::20]


def tokenize_poems(poems: list[str], has_hints: bool) -> list[str]:
    """Return the tokens of `poems`, each followed by a blank line. With `has_hints`, every clause has modern hints."""
    return [
        token
        for poem in poems
        for token in [*(insert_hints(poem, label_modern_rhymes) if has_hints else poem), *POEM_END]
    ]


def iter_training_tokens(poems: list[str], recipe: Recipe, seed: int) -> Iterator[str]:
    """Yield the tokens of one epoch: `poems` and a `recipe.shi_fraction` sample of the shi.

    The poems are shuffled with `seed`, because corpora are sorted by author.
    """
    rng = np.random.default_rng(seed)
    if recipe.hints != "optional":
        yield from tokenize_poems([poems[index] for index in rng.permutation(len(poems))], recipe.hints == "required")
        return
    all_shi = shi() if recipe.shi_fraction else []
    selected_shi = [
        all_shi[index] for index in rng.permutation(len(all_shi))[: int(recipe.shi_fraction * len(all_shi))]
    ]
    labeller_indices = [
        *rng.choice(len(_RHYME_LABELLERS), len(poems), p=CORPUS_HINT_PROBABILITIES),
        *rng.choice(len(_RHYME_LABELLERS), len(selected_shi), p=SHI_HINT_PROBABILITIES),
    ]
    poems = poems + selected_shi
    for index in rng.permutation(len(poems)):
        labeller = _RHYME_LABELLERS[labeller_indices[index]]
        yield from insert_hints(poems[index], labeller) if labeller else poems[index]
        yield from POEM_END
