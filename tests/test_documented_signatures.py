"""Tests that calls and signatures in the documentation's inline code spans match the implementation."""

import ast
import inspect
import re
from collections import defaultdict
from contextlib import suppress

import pytest
from support import ROOT

import nnlib

MODULES = [nnlib, *filter(inspect.ismodule, (getattr(nnlib, name) for name in nnlib.__all__))]
#: Calls of PyTorch or user-defined callables whose names collide with nnlib callables.
EXTERNAL_CALLS = {"BatchNorm(affine=False)", "cost(x, mask=None)", "cost(x, y, mask=None)", "on_epoch(epoch, loss)"}


def collect_signatures():
    """Return the signatures of public callables and their methods, keyed by name."""
    signatures = defaultdict(list)
    for module in MODULES:
        for name, value in inspect.getmembers(module, callable):
            if name.startswith("_") or not getattr(value, "__module__", "").startswith("nnlib"):
                continue
            signatures[name].append(inspect.signature(value))
            for method_name, method in inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ():
                if hasattr(method, "__code__") and method.__module__.startswith("nnlib"):
                    signature = inspect.signature(method)
                    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
                    signatures[method_name].append(signature.replace(parameters=parameters))
    return signatures


SIGNATURES = collect_signatures()


def find_documented_calls():
    """Yield the text, the callable's name and the arguments of each code span that is a call of a public name."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for span in re.findall(r"`([^`]+)`", prose):
            match = re.fullmatch(r"[\w.]*?(\w+)\(([^()]+)\)", span)
            if match and match[1] in SIGNATURES and span not in EXTERNAL_CALLS:
                yield span, match[1], re.split(r",\s+", match[2])


def is_default(parameter, text):
    """Return whether `text` matches `parameter.default`. Any non-literal expression matches a default of None."""
    try:
        return text == "..." or ast.literal_eval(text) == parameter.default
    except (ValueError, SyntaxError):
        return bool(text) and (parameter.default is None or getattr(parameter.default, "__name__", "") == text)


def matches_signature(arguments, signature):
    """Return whether `arguments` bind to `signature`.

    If all keyword arguments equal their defaults, the order of `arguments` must also match `signature`.
    """
    keywords = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    positional = [argument for argument in arguments if "=" not in argument and not argument.startswith("*")]
    with suppress(TypeError):
        signature.bind_partial(*(argument for argument in positional if argument != "..."), **keywords)
        parameters = signature.parameters
        shows_defaults = keywords and all(k in parameters and is_default(parameters[k], v) for k, v in keywords.items())
        if not shows_defaults or "..." in positional:
            return True
        names = [argument.partition("=")[0] for argument in arguments]
        names = names[: next((index for index, name in enumerate(names) if name.startswith("*")), None)]
        expected = [name for name, parameter in parameters.items() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        return names == expected[: len(names)]
    return False


def test_documented_signatures_match_the_code():
    calls = list(find_documented_calls())

    mismatches = [
        span for span, name, arguments in calls if not any(matches_signature(arguments, s) for s in SIGNATURES[name])
    ]

    assert len(calls) > 100
    assert mismatches == []


@pytest.mark.parametrize(
    "arguments", [["n", "momentum=.1"], ["size", "*", "momentum=.1"], ["n", "decay=.5"], ["n", "m"]], ids=str
)
def test_a_wrong_signature_is_detected(arguments):
    assert not matches_signature(arguments, inspect.signature(nnlib.layers.BatchNorm))


def test_pooling_takes_size_stride_and_padding_by_position():
    layer = nnlib.layers.MaxPool2D(3, 2, 1)

    assert (layer.size, layer.stride, layer.padding) == ((3, 3), (2, 2), (1, 1))
