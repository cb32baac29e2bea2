"""A Sphinx extension that generates the API pages, the example pages and the navigation."""

import inspect
import re
import shutil
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import public_api
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.ext.napoleon import NumpyDocstring
from sphinx.util import logging

ROOT = Path(__file__).parents[1]
GENERATED_DIRECTORY = ROOT / "docs/generated"
EXAMPLE_PAGES = {
    "-".join(path.relative_to(ROOT).with_suffix("").parts): path.relative_to(ROOT)
    for path in sorted((ROOT / "examples").rglob("*.py"), key=lambda path: (len(path.parts), path))
}


def format_title(title: str) -> str:
    return f"{title}\n{'=' * len(title)}"


def format_directive(header: str, body: str) -> str:
    return f".. {header}\n\n{textwrap.indent(body, '   ')}"


def format_signature(method: Callable) -> str:
    """Return the signature of `method` without `self` and annotations. A default that is a function shows its name."""
    _, *parameters = inspect.signature(method).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return re.sub(r"<(?:function|class) '?(?:\w+\.)*(\w+)[^>]*>", r"\1", str(signature))


def generate_class_entry(name: str, cls: type) -> Iterator[str]:
    yield f".. autoclass:: {name}"
    if base_path := next(filter(None, map(public_api.get_public_path, cls.__mro__[1:])), None):
        yield f"   Inherits the methods of :class:`{base_path}`."
    for member_name, member in public_api.get_documented_members(cls).items():
        directive = "automethod" if callable(member) else "autoproperty"
        yield f"   .. {directive}:: {member_name}"


def generate_module_page(module_path: str, module: ModuleType) -> Iterator[str]:
    yield format_title(module_path)
    yield f".. automodule:: {module_path}"
    for name, value in public_api.get_exports(module).items():
        if inspect.isclass(value):
            yield from generate_class_entry(name, value)
        elif inspect.isroutine(value):
            yield f".. autofunction:: {name}"
        else:
            type_path = public_api.get_public_path(type(value))
            description = f"An instance of :class:`{type_path}`." if type_path else f"The constant ``{value!r}``."
            yield format_directive(f"py:data:: {name}", description)


def remove_internal_attributes(docstring: str) -> str:
    """Return the docstring of `Function` without the `Attributes` entries that are not user-facing."""

    def filter_entries(section: re.Match) -> str:
        entries = re.findall(r"(?m)^(\w+)(.*\n(?: .*\n)*)", section[2])
        return section[1] + "".join(name + text for name, text in entries if name in public_api.FUNCTION_ATTRIBUTES)

    return re.sub(r"(?m)(^Attributes\n-+\n)((?:.+\n)+)", filter_entries, docstring + "\n")


def generate_function_page(config: Config) -> Iterator[str]:
    """Yield the page of `Function`. autodoc would show its internal import path and its constructor."""
    cls = public_api.Function
    entries = [str(NumpyDocstring(remove_internal_attributes(inspect.getdoc(cls)), config))]
    for name in public_api.FUNCTION_ATTRIBUTES:
        if isinstance(attribute := getattr(cls, name, None), property):
            description = str(NumpyDocstring(inspect.getdoc(attribute), config))
            entries.append(format_directive(f"py:property:: {name}", description))
    for name, method in public_api.get_documented_members(cls).items():
        description = str(NumpyDocstring(inspect.getdoc(method), config))
        entries.append(format_directive(f"py:method:: {name}{format_signature(method)}", description))
    yield format_title("Function")
    yield ":func:`nnlib.function` returns an instance of this class."
    yield format_directive("py:class:: Function", "\n\n".join(entries))


def write_generated_pages(app: Sphinx, config: Config) -> None:
    pages = {path: generate_module_page(path, module) for path, module in public_api.get_public_modules().items()}
    pages["Function"] = generate_function_page(config)
    for name, path in EXAMPLE_PAGES.items():
        pages[name] = [format_title(path.as_posix()), f".. literalinclude:: /{path.as_posix()}\n   :language: python"]
    shutil.rmtree(GENERATED_DIRECTORY, ignore_errors=True)
    GENERATED_DIRECTORY.mkdir()
    for name, blocks in pages.items():
        (GENERATED_DIRECTORY / f"{name}.rst").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def format_toctree(option: str, entries: list[str]) -> str:
    return "\n".join(["", "```{toctree}", option, "", *entries, "```", ""])


def append_navigation(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Append the tables of contents, so that the Markdown files need no Sphinx syntax."""
    if document_name == "README":
        table_rows = re.findall(r"(?m)^\| \[([^]]+)\]\(([\w/]+)\.md\) \|", source[0])
        source[0] += format_toctree(":hidden:", [f"{title} <{page}>" for title, page in table_rows])
    elif document_name == "docs/api":
        names = [*public_api.get_public_modules(), "Function"]
        source[0] += format_toctree(":maxdepth: 1", [f"generated/{name}" for name in names])
    elif document_name == "docs/examples":
        source[0] += "\n## Source code\n"
        source[0] += format_toctree(":maxdepth: 1", [f"generated/{name}" for name in EXAMPLE_PAGES])


def get_constructor_signature(app: Sphinx, kind: str, name: str, cls: object, *_: object) -> tuple[str, None] | None:
    """Return the signature of a layer's `__init__`. autodoc would use that of `Layer.__new__`, which is variadic."""
    if kind != "class" or not inspect.isfunction(cls.__new__):
        return None
    return (format_signature(cls.__init__) if inspect.isfunction(cls.__init__) else "()"), None


def check_math_markup(app: Sphinx, doctree: nodes.document) -> None:
    """Warn about math markup, for which Sphinx would load MathJax from a third-party host."""
    for node in doctree.findall(lambda node: isinstance(node, nodes.math | nodes.math_block)):
        logging.getLogger(__name__).warning("Math markup is not supported. Use Unicode text.", location=node)


def write_index_page(app: Sphinx, exception: Exception | None) -> None:
    if exception is None:
        shutil.copyfile(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("config-inited", write_generated_pages)
    app.connect("source-read", append_navigation)
    app.connect("autodoc-process-signature", get_constructor_signature)
    app.connect("doctree-read", check_math_markup)
    app.connect("build-finished", write_index_page)
    return {"parallel_read_safe": True}
