"""Tests that compare a sample of the graphs from random_graphs.py with PyTensor's Python linker."""

import pytest
from random_graphs import compare_graph

#: Seeds of graphs that PyTensor's rewrites miscompile, or rewrite so that a shape depends on an `ifelse`.
REGRESSION_SEEDS = [51, 221, 5457]


@pytest.mark.parametrize("seed", [*range(8), *REGRESSION_SEEDS])
def test_a_random_graph_matches_the_python_linker(seed):
    compare_graph(seed)
