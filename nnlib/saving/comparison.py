"""Comparing two records of an architecture, which different releases may have written."""

from typing import Any


def find_architecture_difference(saved: dict[str, Any], actual: dict[str, Any]) -> str | None:
    """Return the path of the first attribute that differs between two "architecture" records, or None.

    An attribute that is in only one of `saved` and `actual` is ignored, because a release may add attributes. Array
    contents and random stream states are also ignored, because training changes them.
    """
    stack: list[tuple[str, Any, Any]] = [("model", {"object": 0}, {"object": 0})]
    visited = set()
    while stack:
        path, old, new = stack.pop()
        old_kind, old, new_kind, new = (*_split_encoded_value(old), *_split_encoded_value(new))
        if old_kind == "opaque" != new_kind:  # a later release may serialize more value types
            continue
        if old_kind != new_kind:
            return path
        if old_kind == "object":
            if (old, new) not in visited:
                visited.add((old, new))
                old, new = saved["objects"][old], actual["objects"][new]
                if old["class"] != new["class"]:
                    return path
                names = filter(new["attributes"].__contains__, old["attributes"])
                stack += [(f"{path}.{name}", old["attributes"][name], new["attributes"][name]) for name in names]
        elif old_kind in ("list", "tuple", "dict", "partial"):
            if len(old) != len(new):
                return path
            if old != new or any(isinstance(item, dict | list) for item in old):
                stack += [(f"{path}.{index}", *pair) for index, pair in enumerate(zip(old, new, strict=True))]
        # Also compare `repr`, because NaN != NaN.
        elif old_kind in ("literal", "definition", "opaque") and old != new and repr(old) != repr(new):
            return path
    return None


def _split_encoded_value(encoded: Any) -> tuple[str, Any]:
    """Return the kind and the content of `encoded`, a value serialized by encoding.py."""
    if isinstance(encoded, dict):
        return next(iter(encoded.items()))
    return "list" if isinstance(encoded, list) else "literal", encoded
