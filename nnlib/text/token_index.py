"""The base class of `Vocabulary` and `WordVectors`: a list of unique tokens, with consecutive ids."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any


def to_token_list(tokens: Iterable[Any]) -> list[str]:
    """Return `tokens` as a list. Raise `TypeError` if an item is not a string."""
    tokens = list(tokens)
    if non_strings := [token for token in tokens if not isinstance(token, str)]:
        raise TypeError(f"Tokens must be strings, but got {non_strings[0]!r}.")
    return tokens


class TokenIndex:
    __slots__ = ("__dict__", "__weakref__", "_ids")  # only __dict__ is serialized, so _ids is not saved
    _ids: dict[str, int]

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = to_token_list(tokens)
        if len(self.ids) < len(self.tokens):
            raise ValueError(f"The token {Counter(self.tokens).most_common(1)[0][0]!r} is listed more than once.")

    @property
    def ids(self) -> dict[str, int]:
        """The id of each token."""
        if not hasattr(self, "_ids"):
            self._ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        return self._ids

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self.ids
