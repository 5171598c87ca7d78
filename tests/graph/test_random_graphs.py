"""Any graph, under any choice of rewrites, agrees with the oracle. SPOTWELD_TEST_SEEDS sets how many are tried."""

import os

import pytest

from spotweld import _core
from support.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPOTWELD_TEST_SEEDS", 300))))
def test_random_graph(seed: int) -> None:
    graph = RandomGraph(seed)
    names = _core.rewrite_names()
    some = {name: graph.chance(0.5) for name in names}
    for rewrites in ({}, dict.fromkeys(names, True), dict.fromkeys(names, False), some):
        graph.case.check(rewrites, tolerance=1e-9)
