"""Sphinx configuration. The source directory is the repository root, so relative links work unchanged."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parent))

import nnlib

project = "nnlib"
release = nnlib.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "site_pages"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "docs/generated/*.rst"]
exclude_patterns = [".*", "build"]  # Sphinx would otherwise traverse the virtual environments
myst_heading_anchors = 6
nitpicky = True
smartquotes = False  # smart quotes would convert `--option` to an en dash
highlight_language = "none"

default_role = "literal"  # docstrings quote code in single backticks
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # annotations name internal modules; docstrings give types and shapes
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_google_docstring = False
# Without these three fields, the type of a parameter or result is free text and not a cross-reference.
napoleon_use_keyword = False
napoleon_use_param = False
napoleon_use_rtype = False
# Intersphinx inventories would require network access.
nitpick_ignore_regex = [("py:(class|obj|exc)", r"(?!nnlib\.).*")]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"nnlib {release}"
html_copy_source = False
html_show_copyright = False
