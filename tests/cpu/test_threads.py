"""The CPU engine's pool: the same bits from any number of threads, from several callers, and after a fork."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from spotweld import _core
from support import Case, Window
from support.layers import bottleneck


@pytest.fixture(autouse=True)
def four_threads() -> Iterator[None]:
    _core.set_cpu_threads(4)
    yield
    _core.set_cpu_threads(torch.get_num_threads())


def network(seed: int = 0) -> Case:
    """Each of its passes over an image is several tasks, and its weight gradients are split."""
    case = Case(dtype=torch.float32, seed=seed)
    y = bottleneck("block", case.normal("x", (3, 41, 39, 20)), 12, 48)
    case.train(y.max_pool(Window.square(3, 2)))
    return case


def same(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> bool:
    return all(torch.equal(a[name], b[name]) for name in a)


def test_results_do_not_depend_on_the_number_of_threads() -> None:
    case = network()
    executable = case.compile()
    expected = case.run(executable)
    for threads in (1, 2, 7):
        _core.set_cpu_threads(threads)
        assert same(expected, case.run(executable))


def test_several_threads_run_one_plan_at_once() -> None:
    cases = [network(seed) for seed in range(3)]
    executable = cases[0].compile()
    expected = [case.run(executable) for case in cases]

    def repeat(case: Case, want: dict[str, torch.Tensor]) -> bool:
        return all(same(want, case.run(executable)) for _ in range(5))

    with ThreadPoolExecutor(len(cases)) as callers:
        assert all(callers.map(repeat, cases, expected))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_after_use_runs_plans() -> None:
    case = network()
    executable = case.compile()
    expected = case.run(executable)

    def in_child() -> None:
        torch.set_num_threads(1)  # As a DataLoader's worker does: PyTorch's own pool does not survive a fork.
        assert same(expected, case.run(executable))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
