"""Parameter groups, each with a separate update rule or learning rate."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from nnlib.optimizers.updates import Updates, pair_gradients

type Rule = Callable[..., Updates]


def _get_group_params(group: Any) -> list[SharedVariable]:
    if isinstance(group, tuple):
        return [param for part in group for param in _get_group_params(part)]
    if not isinstance(group, SharedVariable) and not hasattr(group, "params"):
        raise TypeError(
            f"Each key of groups must be a layer, a shared variable or a tuple of them, but one is {group!r}."
        )
    return [group] if isinstance(group, SharedVariable) else group.params


def by_group(rule: Rule, groups: Mapping[Any, Rule]) -> Rule:
    """Combine update rules, each for one group of parameters.

    Parameters
    ----------
    rule : callable
        The rule for parameters that are in no group.
    groups : dict
        The rule for each group. A key is a layer, a shared variable or a tuple of them. A parameter that is in several
        groups uses the rule of the last group.

    Returns
    -------
    callable
        A rule with the signature `rule(params, grads)`.

    Examples
    --------
    >>> from functools import partial
    >>> from nnlib.optimizers import sgd
    >>> v, w = nnlib.shared(0.0), nnlib.shared(0.0)
    >>> rule = by_group(partial(sgd, learning_rate=1), {w: partial(sgd, learning_rate=0.25)})
    >>> nnlib.function([], updates=rule([v, w], T.grad(v + w, [v, w])))()
    []
    >>> float(v.get_value()), float(w.get_value())
    (-1.0, -0.25)
    """
    rules = [rule, *groups.values()]
    if invalid_rules := [each for each in rules if not callable(each)]:
        raise TypeError(
            f"Each rule must be callable, such as partial(adam, learning_rate=0.1), but one is {invalid_rules[0]!r}."
        )

    def apply_group_rules(params: Iterable[SharedVariable], grads: Iterable[TensorVariable]) -> Updates:
        gradients = pair_gradients(params, grads)
        rule_indices = dict.fromkeys(gradients, 0)
        for rule_index, group in enumerate(groups, 1):
            if not (members := gradients.keys() & _get_group_params(group)):
                raise ValueError(f"The group {group!r} contains none of the params being trained.")
            rule_indices |= dict.fromkeys(members, rule_index)
        partitions = [
            {p: g for p, g in gradients.items() if rule_indices[p] == rule_index} for rule_index in range(len(rules))
        ]
        updates, *others = (
            group_rule(list(part), list(part.values()))
            for group_rule, part in zip(rules, partitions, strict=True)
            if part
        )
        for other in others:
            updates.update(other)
            getattr(updates, "learning_rates", []).extend(getattr(other, "learning_rates", ()))
        return updates

    return apply_group_rules
