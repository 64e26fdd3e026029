"""Every operation's untuned default takes the gates that a search gives its winner."""

import random

import pytest
import torch

from lt_tuner import dispatcher
from lt_tuner.adapters.pytorch import tf32
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.verify import Verifier
from tests.default_cases import VIEWS, around_switches, as_called, default_of, least_sizes
from tests.format_data import GGML, LAYOUTS
from tests.gpu.pinning import GPU

CASES = {"least_sizes": least_sizes, "around_switches": lambda op: around_switches(op, GPU)}
PARTS = 2  # so that workers share an operation's compiling


def problems_of(op, cases):
    """A format that shares its layout with one of `LAYOUTS` gets a sample."""
    problems, name = CASES[cases](op), op.removeprefix("fused_").removesuffix("_linear")
    return (
        random.Random(op).sample(problems, len(problems) // 6 + 1)
        if name in set(GGML) - set(LAYOUTS)
        else problems
    )


def fill_free_memory_with_nan():
    """A new stream has no free blocks but those that this has filled."""
    sizes = (*[2**20] * 8, 2**28)
    return [torch.full((size,), 255, dtype=torch.uint8, device=GPU) for size in sizes] and None


def failures(tuned):
    operation, dice = OPERATIONS[tuned.op], random.Random(tuned.key)
    verifier = Verifier(tuned, operation, GPU)
    if operation.untuned_form(tuned) == tuned and (default := default_of(tuned, GPU)):
        plan = operation.solvers[default[0]].build(tuned, default[1], GPU)
        for gate in reversed(verifier.gates):
            if rejection := verifier.check(plan, gate):
                yield f"{tuned}, {plan.summary}: {rejection}"
    for view in VIEWS:
        place = dice.randrange(60)
        call = as_called(tuned, view, place, fill_free_memory_with_nan)
        if rejection := verifier.check(call, verifier.gates[0]):
            yield f"{tuned}, called with {view} tensor {place}: {rejection}"


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("op", OPERATIONS)
def test_untuned_defaults_pass_the_gates(op, cases, part, cache):
    dispatcher.configure(cache=cache, strict=False)
    problems, found = problems_of(op, cases), []
    assert problems
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        for tuned in problems[part::PARTS]:
            with tf32(tuned.dtype == "tf32"):
                found += failures(tuned)
    torch.cuda.synchronize()
    assert not found, "\n".join(found)
