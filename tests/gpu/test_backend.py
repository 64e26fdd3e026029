"""The compiler's backend, with Inductor's own code around our kernels."""

from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters

from tests import hub_kernels
from tests.backend_cases import (
    ENCODERS,
    ESCAPES,
    LORA_FUSIONS,
    MODEL_FUSIONS,
    PATTERNS,
    QUANTISED_FUSIONS,
    assert_near,
    check,
    check_encoder,
    check_own_storage,
    inputs,
    model_step,
    parameters,
    quantised_llama,
    shown,
    with_lora,
)
from tests.checkpoint_data import IDS
from tests.gpu.pinning import GPU, needs_hopper

HALF = torch.float16


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_fused_rightly_or_left_alone(compiled, dispatcher, capsys, name):
    function, fusions = PATTERNS[name]
    check(compiled(function), function, inputs(3, HALF, GPU), parameters(HALF, GPU))
    assert shown(capsys) == Counter(fusions)


def test_results_that_leave_the_graph_have_storage_of_their_own(compiled, dispatcher):
    check_own_storage(compiled, list(ESCAPES.values()), GPU)


def test_one_row_is_fused_under_coordinate_descent(compiled, dispatcher, capsys):
    function, fusions = PATTERNS["everything"]
    whole = compiled(function, options={"coordinate_descent_tuning": True})
    check(whole, function, inputs(1, HALF, GPU), parameters(HALF, GPU))
    assert shown(capsys) == Counter(fusions)


def test_siblings_of_more_rows_under_cuda_graphs(compiled, dispatcher, capsys):
    function, p = PATTERNS["everything"].function, parameters(HALF, GPU)
    whole = compiled(function, mode="reduce-overhead")
    for _ in range(4):
        check(whole, function, inputs(40, HALF, GPU), p)
    assert (shown(capsys), counters["inductor"]["cudagraph_skips"]) == ({"72+72": 1}, 0)


@pytest.mark.parametrize("case", ENCODERS, ids=lambda case: "-".join(map(str, case[:3])))
def test_an_encoder_is_fused(compiled, dispatcher, capsys, case):
    check_encoder(compiled, capsys, GPU, *case)


def test_dynamic_shapes_under_cuda_graphs(compiled, dispatcher):
    function, p = PATTERNS["siblings"].function, parameters(HALF, GPU)
    whole = compiled(function, dynamic=True, mode="reduce-overhead")
    for m in (3, 16, 40):
        for _ in range(4):
            check(whole, function, inputs(m, HALF, GPU), p)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (2, 0)


@pytest.mark.parametrize("family", MODEL_FUSIONS)
def test_a_tiny_model_gives_stock_logits(compiled, dispatcher, capsys, family):
    model, arguments = model_step(family, HALF, GPU)
    assert_near(compiled(model)(**arguments).logits, model(**arguments).logits)
    found = shown(capsys)
    del found[""]
    assert found == MODEL_FUSIONS[family]
    # torch keeps a GEMM with so short a K, even before a GELU.
    assert dispatcher.stats()["defaults"] >= sum(
        count for name, count in found.items() if "bias_gelu" not in name
    )


def test_a_model_with_hub_kernels_is_fused(compiled, dispatcher, capsys, tmp_path, monkeypatch):
    model, arguments = hub_kernels.llama_with_kernels(tmp_path, GPU, monkeypatch)
    hub_kernels.calls.clear()
    found = compiled(model)(**arguments).logits
    assert (shown(capsys), hub_kernels.calls) == (MODEL_FUSIONS["llama"], {})
    assert_near(found, model(**arguments).logits)
    assert hub_kernels.calls == {"norm": 5, "silu": 2, "rotary": 4}


@pytest.mark.parametrize("kind", QUANTISED_FUSIONS)
def test_a_quantised_model_is_fused(compiled, capsys, tmp_path, kind):
    model, ids = quantised_llama(kind, tmp_path, GPU), IDS.to(GPU)
    assert_near(compiled(model)(ids, use_cache=False).logits, model(ids).logits)
    assert shown(capsys) == QUANTISED_FUSIONS[kind]


@needs_hopper
def test_a_quantised_model_is_fused_for_a_prompt_too(compiled, capsys, tmp_path):
    model, ids = quantised_llama("gguf", tmp_path, GPU), IDS.to(GPU).repeat(4, 5)
    assert_near(compiled(model)(ids, use_cache=False).logits, model(ids).logits)
    assert shown(capsys) == QUANTISED_FUSIONS["gguf"]


@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_unmerged_lora_keeps_the_base_layers_fusions(compiled, capsys, kind):
    model, ids = with_lora(kind, GPU), IDS.to(GPU)
    assert_near(compiled(model)(ids, use_cache=False).logits, model(ids).logits)
    assert shown(capsys) == LORA_FUSIONS
