"""Tests that imports follow the package dependency order in `LEVELS`."""

import ast

from support import ROOT

#: Each package may import only from itself and from packages at lower indices of `LEVELS`.
LEVELS = [
    "_utils metadata",
    "plots random variables",
    "batching decoding initializers ops",
    "costs optimizers random_streams runtime",
    "layers metrics",
    "columns",
    "saving",
    "training",
    "text",
    "datasets export vectors",
    "poetry sklearn",
]
PACKAGE_LEVELS = {package: level for level, line in enumerate(LEVELS) for package in line.split()}


def iter_imports(directory):
    """Yield (file path components, imported name components) for each import in the Python files of `directory`."""
    for file in sorted((ROOT / directory).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                yield file.relative_to(ROOT / directory).with_suffix("").parts, name.split(".")


def test_each_package_imports_only_from_lower_levels():
    pairs = {(path[0], name[1]) for path, name in iter_imports("nnlib") if name[0] == "nnlib" and path != ("__init__",)}
    assert ("layers", "ops") in pairs
    assert [
        (importer, imported)
        for importer, imported in pairs
        if importer != imported and PACKAGE_LEVELS[imported] >= PACKAGE_LEVELS[importer]
    ] == []


def test_only_the_runtime_imports_jax_and_triton():
    assert {path[0] for path, name in iter_imports("nnlib") if name[0] in ("jax", "triton", "jax_triton")} == {
        "runtime"
    }


def test_examples_use_only_the_public_interface():
    import nnlib

    names = [name for _, name in iter_imports("examples") if name[0] == "nnlib" and len(name) > 1]
    assert names
    assert [name for name in names if len(name) != 3 or name[2] not in getattr(nnlib, name[1]).__all__] == []


def test_nothing_imports_pytensors_jax_dispatch():
    """Importing PyTensor's JAX dispatch module sets `jax_enable_x64` globally."""
    assert [path for path, name in iter_imports("nnlib") if name[:4] == ["pytensor", "link", "jax", "dispatch"]] == []
