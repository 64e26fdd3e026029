"""Readies kernels while the engine starts, so that no request waits for one."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import TOKEN_MULTIPLE

# A longer prompt meets few new kernels, and its work on the GPU hides their planning.
PROMPT_SIZES = (*range(TOKEN_MULTIPLE, 4096, TOKEN_MULTIPLE), *range(4096, 16_385, 256))


def prepare(
    step: Callable[[list[Problem], torch.device], None],
    problems: Collection[Problem],
    sizes: Iterable[int],
    device: torch.device,
) -> None:
    """Runs the dispatcher's `compile_ahead` or `plan_ahead` on each problem at each number of tokens."""
    # On a fresh stack. At some depths CPython maps memory for each call, which is 20 times as slow.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(step, [each.at(size) for size in sizes for each in problems], device).result()
