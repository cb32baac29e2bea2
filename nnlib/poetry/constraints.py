"""The constraint on each token of a poem, for `LanguageModel.generate_guided`."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlib.poetry.forms import Form
from nnlib.poetry.hints import is_hint, make_hints
from nnlib.poetry.rhyme_books import ANY_TONE
from nnlib.poetry.rhyme_systems import RhymeSystem
from nnlib.poetry.verse import is_line_end

MAX_CHARACTER_USES = 2  # the maximum number of occurrences of a character in a poem
# The minimum distance between equal characters, except for reduplications that occur in the corpus.
MIN_REPEAT_DISTANCE = 16


class Slot(NamedTuple):
    """The constraint on one token: a fixed `token`, a copy of the slot at index `source`, or a vocabulary `mask`.

    If both `token` and `mask` are set, `token` is a user-supplied, out-of-vocabulary character. The model samples a
    substitute from `mask`, and `decode_ids` replaces the substitute with `token`.
    """

    token: str | None = None
    source: int | None = None
    mask: NDArray[np.bool_] | None = None
    is_rhyme: bool = False


def resolve_repeats(form: Form, characters: Mapping[int, str]) -> tuple[dict[int, int], dict[int, str]]:
    """Return the source index of each repeat in `form.repeats`, and `characters` extended with the repeated characters.

    A refrain that conflicts with `characters` is omitted.
    """
    sources: dict[int, int] = {}
    characters = dict(characters)
    for _, group in groupby(enumerate(form.repeats), lambda item: item[1][0] - item[0]):
        refrain = {index: sources.get(source, source) for _, (index, source) in group}
        extended = dict(characters)
        if all(extended.setdefault(refrain[i], characters[i]) == characters[i] for i in refrain if i in characters):
            sources |= refrain
            characters = extended
    return sources, characters | {
        index: characters[source] for index, source in sources.items() if source in characters
    }


class PoemConstraint[Rhyme]:
    """The token constraints of a poem in `form`.

    `rhymes` contains one rhyme per rhyme set, and `characters` maps indices to user-supplied characters.
    """

    def __init__(
        self,
        form: Form,
        characters: Mapping[int, str],
        rhymes: Sequence[Rhyme],
        system: RhymeSystem[Rhyme],
        is_reduplicable: NDArray[np.bool_],
    ) -> None:
        self._vocabulary = system.vocabulary
        self.character_count = len(form.tones)
        self._is_character = system.is_character
        self._is_reduplicable = is_reduplicable
        rhyme_by_index = {
            index: rhyme for indices, rhyme in zip(form.rhyme_sets, rhymes, strict=True) for index in indices
        }
        sources, characters = resolve_repeats(form, characters)
        masks = [
            system.get_rhyme_mask(rhyme_by_index[index], tone, form.book)
            if index in rhyme_by_index
            else system.get_tone_mask(tone)
            for index, tone in enumerate(form.tones)
        ]
        for index, source in sources.items():
            masks[source] = masks[source] & masks[index]

        self.slots: list[Slot] = []
        slot_indices: list[int] = []
        for end, length, mark in zip(form.clause_ends, form.lengths, form.marks, strict=True):
            label = (
                system.format_label(rhyme_by_index[end], form.tones[end], form.book) if end in rhyme_by_index else None
            )
            self.slots += [Slot(hint) for hint in make_hints(length, mark, label) if hint in self._vocabulary]
            for index in range(end + 1 - length, end + 1):
                slot_indices.append(len(self.slots))
                slot = Slot(characters.get(index), is_rhyme=index in rhyme_by_index)
                if index in sources:
                    slot = slot._replace(source=slot_indices[sources[index]])
                elif slot.token is None or slot.token not in self._vocabulary:
                    slot = slot._replace(mask=masks[index] if masks[index].any() else system.get_tone_mask(ANY_TONE))
                self.slots.append(slot)
            self.slots += map(Slot, f"{mark}\n" if is_line_end(mark) else mark)
        self._fixed_ids = np.array([self._vocabulary.ids.get(slot.token or "", 0) for slot in self.slots])
        self._is_rhyme = np.array([slot.is_rhyme for slot in self.slots])

    def get_allowed_tokens(self, ids: NDArray) -> NDArray[np.bool_]:
        """Return the mask of the tokens that may follow each row of `ids`."""
        index = ids.shape[1]
        slot = self.slots[index]
        token_ids = np.arange(len(self._vocabulary))
        if slot.source is not None:
            return token_ids == ids[:, slot.source, None]
        if slot.mask is None:
            return token_ids == self._fixed_ids[index]
        rows = np.arange(len(ids))[:, None]
        allowed = np.tile(slot.mask, (len(ids), 1))
        later_ids = self._fixed_ids[index + 1 :]
        if slot.is_rhyme:
            unused = allowed.copy()
            unused[rows, ids[:, self._is_rhyme[:index]]] = False
            unused[:, later_ids[self._is_rhyme[index + 1 :]]] = False
            allowed = unused if unused.any() else allowed

        character_ids = ids[:, self._is_character[ids[0]]]
        use_counts = np.zeros(allowed.shape, np.int16)
        np.add.at(use_counts, (rows, character_ids), 1)
        unrepeated = allowed & (use_counts < MAX_CHARACTER_USES)
        follows_character = index and self._is_character[ids[0, -1]]
        unrepeated[rows, character_ids[:, -MIN_REPEAT_DISTANCE : -1 if follows_character else None]] = False
        unrepeated[rows, ids[:, -1:]] &= self._is_reduplicable[ids[:, -1:]]
        unrepeated[:, later_ids[1:MIN_REPEAT_DISTANCE]] = False
        unrepeated[:, later_ids[0]] &= self._is_reduplicable[later_ids[0]]
        return unrepeated if unrepeated.any() else allowed

    def decode_ids(self, ids: NDArray) -> str:
        """Decode `ids`, which contains one token id per slot, to the poem text without hint tokens."""
        tokens = (
            slot.token or self._vocabulary.tokens[token_id] for slot, token_id in zip(self.slots, ids, strict=True)
        )
        return "".join(token for token in tokens if not is_hint(token)).rstrip("\n")
