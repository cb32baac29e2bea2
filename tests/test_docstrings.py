"""Tests that the docstrings of public callables follow the template in CONTRIBUTING.md."""

import doctest
import inspect
import re
import runpy

import pytest
from support import ROOT

PUBLIC_API = runpy.run_path(ROOT / "docs/public_api.py")


def collect_public_callables():
    """Yield a pytest parameter set for each public function and class, and for each documented public method."""
    definitions = {
        f"{module_path}.{name}": value
        for module_path, module in PUBLIC_API["get_public_modules"]().items()
        for name, value in PUBLIC_API["get_exports"](module).items()
        if inspect.isroutine(value) or inspect.isclass(value)
    }
    for path, definition in definitions.items():
        yield pytest.param(definition, False, id=path)
    # Users do not call the constructor of `Function`, so only its methods are checked.
    for path, definition in (definitions | {"nnlib.function.Function": PUBLIC_API["Function"]}).items():
        if inspect.isclass(definition):
            for name, member in PUBLIC_API["get_documented_members"](definition).items():
                if callable(member):
                    yield pytest.param(member, True, id=f"{path}.{name}")


def parse_sections(docstring):
    """Return the sections of the NumPy-style `docstring`, keyed by title."""
    _, *titles_and_bodies = re.split(r"(?m)^(\w[\w ]*)\n-{3,}$", inspect.cleandoc(docstring))
    return dict(zip(titles_and_bodies[::2], titles_and_bodies[1::2], strict=True))


def get_documented_parameters(section):
    """Return the parameter names in `section`, a `Parameters` section with entries like `a, b : int` or `**options`."""
    return {name for entry in re.findall(r"(?m)^[^\s:][^:\n]*", section) for name in re.findall(r"\w+", entry)}


def get_signature(definition):
    if inspect.isclass(definition) and not inspect.isfunction(definition.__init__):
        return inspect.Signature()  # the class inherits a built-in constructor
    return inspect.signature(definition)


def find_docstring_errors(definition, is_method):
    sections = parse_sections(definition.__doc__ or "")
    signature = get_signature(definition)
    documented_names = get_documented_parameters(sections.get("Parameters", ""))
    errors = [
        f"Parameters has no entry for {name}"
        for name in signature.parameters
        if name != "self" and name not in documented_names
    ]
    has_result = not inspect.isclass(definition) and signature.return_annotation not in (None, "None")
    if has_result and not sections.get("Returns", "").strip():
        errors.append("Returns is missing")
    if not is_method and not doctest.DocTestParser().get_examples(sections.get("Examples", "")):
        errors.append("Examples is missing or has no doctest")
    return errors


@pytest.mark.parametrize(("definition", "is_method"), list(collect_public_callables()))
def test_docstring_follows_the_template(definition, is_method):
    errors = find_docstring_errors(definition, is_method)

    assert not errors, "; ".join(errors)
