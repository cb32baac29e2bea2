"""Word splitting and indexing in Numba, without a Python string for each occurrence."""

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.files import NUMBA_CACHE, add_path_to_errors
from nnlib._utils.numba_cache import make_cached_jit

_CHARACTER_CAPACITY = 2**22
_SLOT_COUNT = 2**20
_NEWLINE = ord("\n")
_SPACE = ord(" ")
#: Indexed by code point. Higher code points are not whitespace, and are clamped to the last entry.
_IS_SPACE = np.array([chr(code_point).isspace() for code_point in range(0x3002)])


@make_cached_jit()
def _split_words(code_points: NDArray, salt: int, words: NDArray) -> int:
    """Write the start, length and hash of each word to a row of `words`, and return the word count."""
    word_count = 0
    index = 0
    while index < len(code_points):
        start = index
        word_hash = np.uint64(salt)
        while index < len(code_points) and not _IS_SPACE[min(code_points[index], len(_IS_SPACE) - 1)]:
            word_hash = (word_hash ^ (word_hash >> np.uint64(32)) ^ code_points[index]) * np.uint64(0x9E3779B97F4A7C15)
            index += 1
        if index == start:
            index += 1
            if code_points[start] != _NEWLINE:
                continue
        words[word_count, 0] = start
        words[word_count, 1] = index - start
        words[word_count, 2] = word_hash >> np.uint64(32)
        word_count += 1
    return word_count


@make_cached_jit()
def _find_or_insert_words(
    code_points: NDArray,
    words: NDArray,
    slots: NDArray,
    characters: NDArray,
    used_length: int,
    word_count: int,
    codes: NDArray,
) -> int:
    """Write the code of each word to `codes`, inserting new words. Return the used length of `characters`."""
    mask = len(slots) - 1
    # This loop only warms the CPU cache. It has no branches, so its memory loads overlap.
    for word_index in range(len(words)):
        codes[word_index] = characters[slots[words[word_index, 2] & mask, 0]]
    for word_index in range(len(words)):
        start = words[word_index, 0]
        length = words[word_index, 1]
        slot = words[word_index, 2] & mask
        while slots[slot, 0]:
            offset = slots[slot, 0]
            match_length = 0
            while match_length < length and characters[offset + match_length] == code_points[start + match_length]:
                match_length += 1
            if match_length == length and characters[offset + length] == _SPACE:
                break
            slot = (slot + 1) & mask
        else:
            for index in range(length):
                characters[used_length + index] = code_points[start + index]
            slots[slot, 0] = used_length
            slots[slot, 1] = word_count
            characters[used_length + length] = _SPACE
            used_length += length + 1
            word_count += 1
        codes[word_index] = slots[slot, 1]
    return used_length


class WordHashTable:
    """A fixed-size hash table that assigns codes to words in order of first occurrence. A newline counts as a word.

    The words are stored in one array of code points, starting at offset 1, each terminated by a space. A slot stores
    the offset and the code of its word, or zeros if it is empty.
    """

    def __init__(self, length: int) -> None:
        """Allocate capacity for a text of at least `length` characters."""
        self.words: list[str] = []
        self._slots = np.zeros((max(_SLOT_COUNT, 2 ** (length + 1).bit_length()), 2), np.uint32)
        self._characters = np.empty(max(_CHARACTER_CAPACITY, 2 * length + 1), np.uint32)
        self._used_length = 1

    def has_capacity(self, length: int) -> bool:
        """Return whether any text of `length` characters fits with a load factor of at most 0.5."""
        return self._used_length + 2 * length <= len(self._characters) and 2 * len(self.words) + length + 2 <= len(
            self._slots
        )

    @add_path_to_errors(NUMBA_CACHE)
    def encode_words(self, code_points: NDArray[np.uint32]) -> NDArray[np.int32]:
        """Return the code of each word in `code_points`, and append new words to `self.words`."""
        salt = hash(__name__)  # randomized per process, so that an input cannot force hash collisions
        words = np.empty((len(code_points), 3), np.int64)
        words = words[: _split_words(code_points, salt, words)]
        codes = np.empty(len(words), np.int32)
        previous_length = self._used_length
        self._used_length = _find_or_insert_words(
            code_points, words, self._slots, self._characters, previous_length, len(self.words), codes
        )
        new_characters = self._characters[previous_length : self._used_length]
        self.words += new_characters.tobytes().decode("utf-32-le", "surrogatepass").split(" ")[:-1]
        return codes
