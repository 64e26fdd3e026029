"""Each kernel and rewrite takes every gate, in several configs."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice

import pytest
import torch

from lt_tuner.cuda import kernel, nvrtc
from lt_tuner.cuda.device import card
from lt_tuner.errors import UnsupportedError
from lt_tuner.kernels.grouped import launch as tiled
from lt_tuner.kernels.grouped import solver as grouped
from lt_tuner.kernels.tiled import stage
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.experts import many_tokens, staged
from lt_tuner.ops.matmul.rewrites.solver import scratch_limit
from lt_tuner.ops.verify import Verifier
from lt_tuner.problems.problem import round_up
from lt_tuner.tuning.worker.buffers import Buffers
from tests.gpu.pinning import GPU, configs, needs_hopper, pin
from tests.helpers import exact_linear, integers, problem, python
from tests.kernel_cases import AMPERE, FEW_ROWS, GEMV, KERNEL_CASES, REWRITES, WIDE_CASES, some_configs
from tests.nvfp4_data import exact_gemv, gemv_operands


def rejections(name, tuned, chosen, gates=slice(None)):
    operation = OPERATIONS[tuned.op]
    buffers = Buffers(verifier := Verifier(tuned, operation, GPU), 0)
    plans = [operation.solvers[name].build(tuned, config, GPU) for config in chosen]
    found = [(plan.summary, verifier.check(plan, gate)) for gate in verifier.gates[gates] for plan in plans]
    found += [(plan.summary, verifier.check_repeats(plan, buffers.operands)) for plan in plans]
    return [f"{summary}: {rejection}" for summary, rejection in found if rejection]


@pytest.mark.parametrize(("name", "tuned"), KERNEL_CASES, ids=str)
def test_a_kernels_configs_pass_every_gate(name, tuned):
    assert rejections(name, tuned, some_configs(name, tuned, card(0), 4)) == []


@needs_hopper
@pytest.mark.parametrize(("name", "tuned"), WIDE_CASES, ids=str)
def test_fused_configs_for_many_rows_pass_every_gate(name, tuned):
    assert rejections(name, tuned, some_configs(name, tuned, card(0), 5)) == []


@needs_hopper
@pytest.mark.parametrize("tuned", FEW_ROWS, ids=str)
def test_tiles_that_split_k_pass_every_gate(tuned):
    assert rejections("split_k", tuned, some_configs("split_k", tuned, card(0), 8)) == []


@needs_hopper
@pytest.mark.parametrize("mode", ["g128", "g64_desc_act"])
@pytest.mark.parametrize(
    ("dtype", "fusion"), [("bf16", "norm addend silu residual"), ("bf16", ""), ("fp32", "")]
)
def test_a_long_prompt_is_staged_in_pieces_of_bounded_size(monkeypatch, mode, dtype, fusion):
    monkeypatch.setattr(stage, "WORKSPACE_LIMIT", 0)
    op, others = ("fused_int4_linear", {"fusion": fusion}) if fusion else ("int4_linear", {})
    tuned = problem("1500x1024x544", op=op, dtype=dtype, scale_mode=mode, **others)
    solver = OPERATIONS[tuned.op].solvers["decoding"]
    config = solver.guess(tuned, card(0)) | {"tokens": 96, "split": 1}
    assert config["kernel"] == ("decoding_wide" if fusion else "decoding_tiled")
    assert solver.build(tuned, config, GPU).workspace_bytes <= 2 * tuned.n * tuned.k
    assert rejections("decoding", tuned, [config]) == []


def with_gaps(matrix, letter):
    """Its values as (1, rows, columns), with NaN between the rows as stored, and their stride."""
    stored = matrix if letter == "n" else matrix.mT
    stride = round_up(stored.shape[-1], 8) + 24
    view = stored.new_full((*stored.shape[:-1], stride), torch.nan)[..., : stored.shape[-1]].copy_(stored)
    return view if letter == "n" else view.mT, stride


@pytest.mark.parametrize(
    ("name", "tuned"),
    [
        *(("gemv", each) for each in GEMV if each.batch == 1 and each.k > 1),
        *(("cublaslt", problem("72x264x2056", layout=layout)) for layout in ("nn", "nt", "tn", "tt")),
    ],
    ids=str,
)
def test_plans_are_exact_on_padded_rows(name, tuned):
    operation = OPERATIONS[tuned.op]
    solver, verifier = operation.solvers[name], Verifier(tuned, operation, GPU)
    chosen = some_configs(name, tuned, card(0), 1) if name == "gemv" else list(configs(tuned))[::97]
    verifier.load(gate := verifier.gates[0])
    views = {
        side: with_gaps(verifier.operands[side], letter)
        for side, letter in zip("ab", tuned.layout, strict=True)
    }
    others = {side: view for side, (view, _) in views.items()}
    right = [each for each in chosen if not verifier.check(solver.build(tuned, each, GPU), gate)]
    assert right
    for config in right:
        plan = solver.build_padded(tuned, config, GPU, {side: stride for side, (_, stride) in views.items()})
        on_views = replace(plan, run=lambda out, given, space, run=plan.run: run(out, given | others, space))
        assert verifier.check(on_views, gate) is None, plan.summary


@pytest.fixture
def as_ampere(monkeypatch):
    """Builds the kernels' sm_80 branches as PTX, which the driver compiles for whichever card is here."""
    read = nvrtc._read
    monkeypatch.setattr(nvrtc, "_read", lambda program, what: read(program, what.replace("CUBIN", "PTX")))
    monkeypatch.setattr(nvrtc, "architecture", lambda capability: "compute_80")
    for module in (kernel, tiled, grouped, many_tokens, staged):
        monkeypatch.setattr(module, "card", lambda index: AMPERE)
    monkeypatch.setattr(kernel, "_function", kernel._function.__wrapped__)


@pytest.mark.parametrize(("name", "tuned"), KERNEL_CASES[::3], ids=str)
def test_the_branches_for_older_cards_pass_too(as_ampere, name, tuned):
    assert rejections(name, tuned, some_configs(name, tuned, AMPERE, 0)) == []


def test_older_cards_decode_every_scale(as_ampere, dispatcher):
    a, x, _, scale_x = gemv_operands(1, 256, 16, GPU)
    tensors = (a, x, torch.arange(256, device=GPU).byte().view(1, 256, 1), scale_x)
    torch.testing.assert_close(
        dispatcher.nvfp4_gemv(*tensors), exact_gemv(*tensors), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("tuned", REWRITES, ids=str)
def test_a_rewrite_is_exact_and_within_one_padded_copy(tuned):
    solver = OPERATIONS["matmul"].solvers["rewrite"]
    firsts = {}
    for config in configs(tuned, "rewrite", most=30):
        with suppress(UnsupportedError):  # a pick that needs too much memory of its own
            assert solver.build(tuned, config, GPU).workspace_bytes <= scratch_limit(tuned)
            firsts.setdefault((config["recipe"], config["row_bytes"]), config)
    assert len(firsts) == (4 if tuned.layout == "nt" and tuned.k % 8 == 0 else 2)
    assert rejections("rewrite", tuned, firsts.values(), slice(1)) == []


@pytest.mark.parametrize("recipe", ["tail", "pad"])
def test_a_rewrite_keeps_no_copy_of_the_weights(tune, dispatcher, cache, recipe):
    vocabulary = problem("40x5003x64", layout="nt")
    config = next(each for each in islice(configs(vocabulary, "rewrite"), 50) if each["recipe"] == recipe)
    pin(cache, tune(vocabulary), "rewrite", config)
    x, weight = integers(40, 64, device=GPU), integers(5003, 64, device=GPU)
    for _ in range(3):
        weight.data.copy_(integers(5003, 64, device=GPU))  # unseen by the version counter
        expected = exact_linear(x, weight)
        before = torch.cuda.memory_allocated()
        result = dispatcher.linear(x, weight)
        assert result.is_contiguous()
        assert torch.equal(result, expected)
        del result
        assert torch.cuda.memory_allocated() == before
    assert dispatcher.stats()["hits"] == 3


@pytest.mark.parametrize(
    ("tuned", "solver"),
    [
        (problem("256x20001x512", layout="nt", out_dtype="fp32"), "rewrite"),
        (problem("2x512x2048", layout="nt"), "gemv"),
        (problem("512x2048", op="nvfp4_gemv"), "nvfp4_gemv"),
        (problem("2^20", op="cumsum", dtype="fp32"), "scan"),
    ],
    ids=str,
)
def test_a_search_finds_our_solver_where_it_is_far_ahead(tune, tuned, solver):
    assert tune(tuned, budget_s=1.5).solver == solver


def test_first_calls_compile_inside_a_capture_and_take_under_three_seconds(tmp_path):
    script = """
import time, torch
from lt_tuner import dispatcher, nvfp4
x, weight = torch.ones(1, 2048, device="cuda").half(), torch.ones(512, 2048, device="cuda").half()
(a, scale_a, _), (v, scale_v, _) = nvfp4.quantize(weight * 6, alpha=1), nvfp4.quantize(x[0] * 3, alpha=1)
ones = torch.ones(100_000, device="cuda")
for call, last in [
    (lambda: dispatcher.linear(x, weight), 2048),
    (lambda: dispatcher.nvfp4_gemv(a, v, scale_a, scale_v), 18 * 2048),
    (lambda: dispatcher.cumsum(ones, 0), 100_000),
]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        started = time.monotonic()
        out = call()
        print(time.monotonic() - started)
    graph.replay()
    assert out.flatten()[-1] == last
assert dispatcher.stats()["defaults"] == 3
"""
    done = python("-c", script, LT_TUNER_KERNEL_CACHE=str(tmp_path / "kernels"))
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert max(map(float, done.stdout.split())) < 3
