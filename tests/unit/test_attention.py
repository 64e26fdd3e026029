"""Decode attention in plain torch, its refusals, its problems and its gates."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lt_tuner import InputError, dispatcher
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.attention.in_torch import attend
from lt_tuner.ops.attention.operands import Numbers
from lt_tuner.ops.verify import Verifier
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.attention import attention_of
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.solvers.base import Plan
from lt_tuner.store.output_file import write_workload
from lt_tuner.workloads import Workload
from tests.attention_data import OPTIONS, arguments, check, check_only_lowest_bias, holes
from tests.kernel_cases import AMPERE, ATTENTION, HOPPER, attention

HALF, CPU = torch.float16, torch.device("cpu")
OPERATION = OPERATIONS["decode_attention"]


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_the_plain_loops_result(name):
    given = arguments(HALF, "cpu")
    check(given, **OPTIONS[name](given))


def test_a_row_of_only_the_lowest_bias_is_a_mean():
    check_only_lowest_bias(torch.bfloat16, "cpu")


def test_it_agrees_with_torchs_attention_in_fp32_and_for_many_tokens():
    given = arguments(torch.float32, "cpu", tokens=11, positions=(0, 5, 100))
    q, _, _, keys, values, _ = given
    found = dispatcher.decode_attention(*given, mask=(mask := holes(given)))
    wanted = F.scaled_dot_product_attention(
        q.transpose(1, 2), keys.nan_to_num(), values.nan_to_num(), mask, enable_gqa=True
    )
    torch.testing.assert_close(found, wanted.transpose(1, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"q": g["q"][0]}, "are not .batch, tokens, heads, size"),
        (lambda g: {"q": g["q"][:, :, :5]}, "multiple of key heads"),
        (lambda g: {"v": g["v"][:1]}, r"v has the shape \(1, 2, 2, 64\)"),
        (lambda g: {"k": None}, "k must be a tensor"),
        (lambda g: {"keys": g["keys"].float()}, "keys is torch.float32, but q is"),
        (lambda g: {"position": 3}, "position must be a tensor"),
        (lambda g: {"position": torch.zeros(3)}, "position cannot be torch.float32"),
        (lambda g: {"mask": torch.ones(3, 150, dtype=torch.bool)}, "mask has the shape"),
        (lambda g: {"mask": torch.ones(150, dtype=torch.int64)}, "mask cannot be torch.int64"),
        (lambda g: {"mask": torch.ones(150, dtype=torch.bool), "window": 4}, "a mask alone"),
        (lambda g: {"window": 0}, "positive whole number"),
        (lambda g: {"soft_cap": 0}, "the cap not 0"),
        (lambda g: {"scale": float("nan")}, "finite numbers"),
        (lambda g: {"rope": (g["q"], g["q"])}, "must be a dispatcher.RoPE"),
        (lambda g: {"rope": dispatcher.RoPE(*torch.ones(2, 2, 66))}, "turn 66 values"),
        (lambda g: {"q_norm": dispatcher.RMSNorm(torch.ones(64))}, "or both be None"),
    ],
)
def test_bad_arguments_are_refused_before_the_cache_is_written(change, message):
    given = dict(zip(["q", "k", "v", "keys", "values", "position"], arguments(HALF, "cpu"), strict=True))
    with pytest.raises(InputError, match=message):
        dispatcher.decode_attention(**given | change(given))
    assert given["values"][0].isnan().all()


@pytest.mark.parametrize(
    ("shape", "fusion", "message"),
    [
        ("1x64x64", "", "needs its query heads"),
        ("1x64x64", "6/4", "multiple of the key heads"),
        ("9x64x64", "4/2", "up to 8 new tokens"),
        ("1x64x260", "4/2", "head size"),
        ("1x64x64", "4/2 rope=24", "multiple of 16"),
        ("1x64x64", "4/2 mask bias", "either a mask or a bias"),
        ("1x64x64", "4/2 8/2", "twice"),
        ("1x64x64", "4/2 silu", "not 'silu'"),
        ("64x64", "4/2", "new tokens, slots and head size"),
    ],
)
def test_a_problem_that_no_plan_computes_is_refused(shape, fusion, message):
    with pytest.raises(InputError, match=message):
        attention(shape, 1, fusion)


def test_a_list_of_misses_reads_back_as_the_same_problems(tmp_path):
    write_workload(path := tmp_path / "misses.json", list(map(WorkloadEntry, ATTENTION)))
    assert {each.problem for each in Workload(files=[path]).entries(ProblemOptions())} == set(ATTENTION)


@pytest.mark.parametrize("card", [HOPPER, AMPERE], ids=lambda card: card.name)
def test_the_default_fits_every_size(card):
    solver = OPERATION.solvers["attention"]
    for slots in (8, 17, 33, 384, 5000, 2**27):
        for batch, heads, tokens, size in [
            (1, "1/1", 1, 8),
            (1, "71/1", 8, 128),
            (3, "32/8", 8, 256),
            (4096, "32/8", 1, 64),
        ]:
            tuned = attention((tokens, slots, size), batch, heads)
            assert solver.fits(tuned, card, solver.checked(tuned, card, solver.guess(tuned, card))), tuned


def in_torch(tuned, before=None, after=None, numbers=None, **changes):
    def run(out, operands, workspace):
        given = {**operands, **(before(operands) if before else {})}
        out.copy_(attend(attention_of(tuned)._replace(**changes), numbers or Numbers(), given, torch.float32))
        if after:
            after(operands, out)

    return Plan(run, "in torch")


def without_a_key(operands):
    return {"mask": operands["mask"] & (torch.arange(operands["mask"].shape[-1]) != 700)}


FAULTS = {
    "drops one key": {"before": without_a_key},
    "writes no values": {"before": lambda given: {"values": given["values"].clone()}},
    "writes k before RoPE": {"after": lambda given, _: given["keys"][:, :, -1].copy_(given["k"][:, -1])},
    "spoils another slot": {"after": lambda given, _: given["keys"][0, 0, 3].fill_(7)},
    "takes one length for all": {"before": lambda given: {"position": given["position"][:1].expand(3)}},
    "reads hidden values": {"after": lambda given, out: out.add_(0 * given["values"].mean())},
    "swaps two heads": {"after": lambda _, out: out[:, :, :2].copy_(out[:, :, :2].flip(2))},
    "forgets the norm": {"norm": False},
    "turns the wrong pairs": {"interleaved": True},
    "forgets the sinks": {"sinks": False},
    "has another scale": {"numbers": Numbers(scale=0.14)},
}


def rejections(tuned, plan):
    verifier = Verifier(tuned, OPERATION, CPU)
    return [rejection for gate in verifier.gates if (rejection := verifier.check(plan, gate))]


@pytest.mark.parametrize("tuned", ATTENTION, ids=str)
def test_the_gates_pass_a_right_plan(tuned):
    assert rejections(tuned, in_torch(tuned)) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gates_reject_a_faulty_plan(fault):
    tuned = replace(attention("1x1500x128", 3, "8/2 norm rope mask sinks"), dtype="fp16", out_dtype="fp16")
    assert rejections(tuned, in_torch(tuned, **FAULTS[fault]))
