"""Checking that the vocabularies of a model and of the loaded file map each token to the same id."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from nnlib._utils.files import PathLike
from nnlib._utils.nest import get_container_items
from nnlib.layers.base import Layer
from nnlib.saving.file_format import Contents
from nnlib.saving.registry import get_known_definitions

_VOCABULARY_CLASS = "nnlib.Vocabulary"


def _iter_vocabularies(value: Any, path: str, cls: type, visited: set[int]) -> Iterator[tuple[str, list[str]]]:
    if isinstance(value, cls):
        yield path, vars(value)["tokens"]
    elif id(value) not in visited:
        children = get_container_items(vars(value) if isinstance(value, Layer) else value) or {}
        for key, child in children.items():
            yield from _iter_vocabularies(child, f"{path}.{key}", cls, visited | {id(value)})


def find_vocabularies(model: Layer) -> dict[str, list[str]]:
    """Return the tokens of each vocabulary in `model`, keyed by an attribute path such as `model.vocabulary`."""
    cls = get_known_definitions().get(_VOCABULARY_CLASS)  # nnlib.text imports this package, and registers the class
    return {} if cls is None else dict(_iter_vocabularies(model, "model", cls, set()))


def _read_tokens(contents: Contents, vocabulary_path: str) -> list[str] | None:
    """Return the tokens of the file's vocabulary at `vocabulary_path`, or None if the file has no such vocabulary."""
    if "architecture" not in contents.records:
        return contents.records.get("vocabularies", {}).get(vocabulary_path)
    objects = contents.records["architecture"]["objects"]
    encoded: Any = {"object": 0}
    for key in [*vocabulary_path.split(".")[1:], "tokens"]:
        match encoded:
            case {"object": index}:
                encoded = objects[index]["attributes"].get(key)
            case {"list": items} | {"tuple": items}:
                encoded = {str(index): item for index, item in enumerate(items)}.get(key)
            case {"dict": pairs}:
                encoded = {str(name): item for name, item in pairs}.get(key)
            case _:
                return None
    return encoded.get("list") if isinstance(encoded, dict) else None


def check_vocabularies(model: Layer, contents: Contents, path: PathLike) -> None:
    """Raise `ValueError` if a vocabulary of `model` differs from the vocabulary at the same path in `contents`."""
    for vocabulary_path, tokens in find_vocabularies(model).items():
        saved_tokens = _read_tokens(contents, vocabulary_path)
        for token_id, (saved_token, token) in enumerate(zip_longest(saved_tokens or tokens, tokens)):
            if saved_token != token:
                raise ValueError(
                    f"{path} was written for another vocabulary: id {token_id} is {saved_token!r} in the file, but "
                    f"{token!r} in {vocabulary_path}. Build the model with the vocabulary that the weights were "
                    f"trained with, which nnlib.load(path) returns with the model unless the file has weights only."
                )
