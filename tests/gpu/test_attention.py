"""Decode attention as users call it, alone and under the backend."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import lt_tuner
from tests.attention_cases import (
    DECODERS,
    STEPS,
    attentions_shown,
    check_decoding,
    check_step,
    decoder,
    step_inputs,
)
from tests.attention_data import OPTIONS, SLOTS, arguments, causal, check, check_only_lowest_bias, expected
from tests.default_cases import amid_nan
from tests.gpu.pinning import GPU
from tests.helpers import python
from tests.kernel_cases import attention

HALF = torch.float16


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_the_plain_loops_result(dispatcher, name):
    given = arguments(HALF, GPU)
    check(given, **OPTIONS[name](given))
    assert dispatcher.stats()["defaults"] == (name != "both, with few angles")


@pytest.mark.parametrize(
    ("group", "size", "tokens"), [(1, 64, 1), (3, 80, 8), (7, 96, 1), (16, 128, 3), (2, 256, 8)]
)
def test_groups_and_head_sizes(dispatcher, group, size, tokens):
    given = arguments(torch.bfloat16, GPU, tokens, 2 * group, 2, size, positions=(0, 31, SLOTS - tokens))
    check(given, **OPTIONS["norms and RoPE"](given))
    assert dispatcher.stats()["defaults"] == 1


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_a_row_of_only_the_lowest_bias_is_a_mean(dispatcher, dtype):
    check_only_lowest_bias(dtype, GPU)


@pytest.mark.parametrize(
    "view",
    [partial(amid_nan, offset=1), lambda each: each.transpose(1, 2).contiguous().transpose(1, 2)],
    ids=["misaligned", "by slot"],
)
def test_a_cache_in_another_layout_is_updated(dispatcher, view):
    given = arguments(HALF, GPU)
    given[3:5] = map(view, given[3:5])
    check(given)


def test_a_replay_follows_a_cache_that_is_reset_or_cropped(dispatcher):
    given = arguments(HALF, GPU, positions=(SLOTS - 2,) * 3)
    mask = causal(given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [dispatcher.decode_attention(*given), dispatcher.decode_attention(*given, mask=mask)]
    for position in (SLOTS - 2, 60, 0):
        given[5].fill_(position)
        mask.copy_(causal(given))
        given[3][:, :, position:] = given[4][:, :, position:] = torch.nan
        graph.replay()
        for result in results:
            torch.testing.assert_close(result.double().cpu(), expected(given)[0], rtol=0.005, atol=0.005)


def test_a_cache_of_over_2_to_the_31_elements(dispatcher):
    small, slots = arguments(HALF, GPU), 2**31 // (3 * 2 * 64) + 2**16
    large = torch.empty(2, 3, 2, slots, 64, dtype=HALF, device=GPU)
    large[:, :, :, -SLOTS:] = torch.stack(small[3:5])
    small[5].clamp_(min=30)
    large.nan_to_num_(), small[3].nan_to_num_(), small[4].nan_to_num_()
    found = dispatcher.decode_attention(*small[:3], *large, small[5] + slots - SLOTS, window=30)
    assert dispatcher.stats()["defaults"] == 1
    torch.testing.assert_close(found, check(small, window=30), rtol=0.004, atol=0.004)
    assert torch.equal(large[:, :, :, -SLOTS:], torch.stack(small[3:5]))


def test_a_position_past_the_end_is_an_error_as_in_torch():
    script = """
import torch
from lt_tuner import dispatcher
q, cache = torch.ones(1, 2, 1, 64, device="cuda").half(), torch.ones(2, 1, 1, 32, 64, device="cuda").half()
print(dispatcher.decode_attention(q, q, q, *cache, torch.tensor(30, device="cuda")).sum().item(), flush=True)
print(dispatcher.decode_attention(q, q, q, *cache, torch.tensor(31, device="cuda")).sum().item())
"""
    done = python("-c", script)
    assert (done.stdout.split(), "CUDA error" in done.stderr) == (["128.0"], True)


def test_a_search_stores_a_winner_that_is_replayed(tune, dispatcher):
    record = tune(attention((2, SLOTS, 64), 3, "6/2 soft_cap", "fp16"), budget_s=1)
    dispatcher.reload()
    check(arguments(HALF, GPU), soft_cap=1.5)
    assert (record.solver, dispatcher.stats()["hits"]) == ("attention", 1)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_fused_rightly_or_left_to_torch(compiled, dispatcher, capsys, name):
    function, fusion = STEPS[name]
    given = step_inputs(3, HALF, GPU)
    given.mask[0, :, 0, 0] = True  # cuDNN has its own answer for a row with no visible key
    check_step(compiled(function), function, given)
    assert attentions_shown(capsys) == Counter([fusion] if fusion else [])


def test_fp32_stays_torchs(compiled):
    check_step(compiled(STEPS["usual"][0]), STEPS["usual"][0], step_inputs(1, torch.float32, GPU))


@pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "gpt_oss"])
def test_a_tiny_model_gives_stock_logits(compiled, dispatcher, capsys, family):
    model = decoder(family, HALF, GPU)
    check_decoding(compiled(model), model, steps=1)
    assert attentions_shown(capsys) == Counter(DECODERS[family][1])


def test_transformers_own_loop_updates_its_cache_in_place_under_cuda_graphs(compiled, dispatcher, capsys):
    from transformers import CompileConfig

    from tests.generate_cases import assert_follows_the_model, prompt

    model = decoder("llama", HALF, GPU)
    options = {"cache_implementation": "static", "compile_config": CompileConfig(backend=lt_tuner.__name__)}
    for _ in range(2):
        result = model.generate(
            **prompt(model), **options, max_new_tokens=9, return_dict_in_generate=True, output_logits=True
        )
        assert_follows_the_model(model, prompt(model), result)
    assert set(attentions_shown(capsys)) == {"4/2 rope=32 mask"}
    assert counters["inductor"]["cudagraph_skips"] == 0
