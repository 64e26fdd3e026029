"""The backend's search for decode attention, on a CPU, where the operation runs in plain torch."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from lt_tuner.integrations.inductor.attention.sdpa import MARKED
from tests.attention_cases import (
    DECODERS,
    HEADS,
    SIZE,
    SLOTS,
    STEPS,
    attentions_shown,
    check_decoding,
    check_step,
    decoder,
    step_inputs,
)
from tests.backend_cases import assert_near

HALF = torch.float16
pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning"),
]


def repeats_the_cache(nodes):
    copies = (node.meta["val"] for node in nodes if node.target == torch.ops.aten.clone.default)
    return any(each.numel() >= 3 * HEADS * SLOTS * SIZE for each in copies)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_fused_rightly_or_left_without_its_repeat(compiled, nodes, capsys, name):
    function, fusion = STEPS[name]
    check_step(compiled(function), function, step_inputs(3, HALF, "cpu"))
    assert attentions_shown(capsys) == Counter([fusion] if fusion else [])
    assert not repeats_the_cache(nodes)
    assert MARKED not in [node.target for node in nodes]


@pytest.mark.parametrize("name", ["usual", "a bias for each head", "written out"])
def test_fp32_stays_torchs_without_its_repeat(compiled, nodes, capsys, name):
    function, _ = STEPS[name]
    check_step(compiled(function), function, step_inputs(2, torch.float32, "cpu"))
    assert not attentions_shown(capsys)
    assert not repeats_the_cache(nodes)


def test_a_prompt_stays_torchs(compiled, nodes, capsys):
    function, _ = STEPS["usual"]
    check_step(compiled(function), function, step_inputs(9, HALF, "cpu"))
    assert not attentions_shown(capsys)
    assert repeats_the_cache(nodes)


def test_one_graph_serves_every_batch(compiled, capsys):
    function, _ = STEPS["norms"]
    whole = compiled(function)
    for batch in (3, 5, 7):
        check_step(whole, function, step_inputs(1, HALF, "cpu", batch))
    assert attentions_shown(capsys) == {"6/2 norm rope=32 mask": 2}


def test_a_growing_cache_is_not_repeated(compiled, nodes, capsys):
    def function(q, keys, mask):
        keys = keys.repeat_interleave(3, 1)
        return F.scaled_dot_product_attention(q, keys, keys, mask)

    whole = compiled(function, dynamic=True)
    for slots in (SLOTS, SLOTS + 1):
        given = (
            torch.randn(3, HEADS, 1, SIZE).half(),
            torch.randn(3, 2, slots, SIZE).half(),
            torch.rand(3, 1, 1, slots) < 0.7,
        )
        assert_near(whole(*given), function(*given))
    assert not attentions_shown(capsys)
    assert all(node.meta["val"].dim() < 5 for node in nodes if node.target == torch.ops.aten.clone.default)


@pytest.mark.parametrize("family", DECODERS)
def test_a_tiny_model_gives_stock_logits(compiled, capsys, family):
    model = decoder(family, HALF, "cpu")
    check_decoding(compiled(model), model, steps=1)
    assert attentions_shown(capsys) == Counter(DECODERS[family][1])


def test_several_new_tokens_are_fused_too(compiled, capsys):
    model = decoder("qwen3", HALF, "cpu")
    check_decoding(compiled(model), model, tokens=4)
    assert attentions_shown(capsys) == Counter(DECODERS["qwen3"][1])
