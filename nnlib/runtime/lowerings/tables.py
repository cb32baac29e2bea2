"""Looking up an operation in a table that is keyed by class."""

from collections.abc import Container

_DEFINING_METHODS = frozenset({"perform", "make_thunk", "impl", "rng_fn", "rng_fn_scipy"})


def find_table_key(op: object, table: Container[type]) -> type | None:
    """Return the class of `op`, or its nearest base, that is in `table`.

    A subclass that overrides one of `_DEFINING_METHODS` does not inherit the entry of its base.
    """
    for op_type in type(op).__mro__:
        if op_type in table:
            return op_type
        if not _DEFINING_METHODS.isdisjoint(vars(op_type)):
            break
    return None
