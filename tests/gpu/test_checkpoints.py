"""Quantised layers, `quantize` and `load` on a GPU."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, CompileConfig

import lt_tuner
from lt_tuner import UnsupportedError
from lt_tuner.integrations.inductor import BACKEND
from tests.checkpoint_data import (
    FP8_MODES,
    IDS,
    LAYERS,
    MAKERS,
    QUANTIZERS,
    assert_near,
    by_transformers,
    layer_of,
    same_bits,
    write_gguf,
    write_safetensors,
)
from tests.gpu.pinning import GPU, needs_hopper
from tests.integer_data import write_integers
from tests.models import wide_model


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_moves_with_its_bytes_and_runs_our_kernels(dispatcher, kind):
    layer, _, plain = layer_of(kind)
    tensors = layer.state_dict()
    layer = copy.deepcopy(layer.to(GPU, torch.float16))
    for m, dtype in ((1, torch.float16), (7, torch.float32), (70, torch.bfloat16)):
        x = torch.randn(m, 512).to(dtype)
        result = layer(x.to(GPU))
        assert result.dtype == dtype
        assert_near(result, plain(x.double()), 0.04 if m > 32 and layer.codes.is_floating_point() else 2**-7)
    assert dispatcher.stats()["defaults"] == 3
    assert same_bits(layer.float().state_dict(), tensors)
    assert same_bits(layer.cpu().state_dict(), tensors)


@pytest.mark.parametrize("kind", FP8_MODES)
def test_a_layer_that_keeps_16_bits_does_so_for_many_rows(kind):
    layer, _, plain = layer_of(kind)
    layer.quantize_x, x = False, torch.randn(300, 512).half()
    assert_near(layer.to(GPU, torch.float16)(x.to(GPU)), plain(x.double()), 2**-9)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_captured_graph_sees_a_new_state_dict(kind):
    (layer, *_), (_, tensors, plain) = layer_of(kind), layer_of(kind)
    layer, x = layer.to(GPU, torch.float16), torch.randn(2, 512, device=GPU).half()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    layer.load_state_dict(tensors)
    graph.replay()
    assert_near(result, plain(x.cpu().double()), 2**-9)


@pytest.mark.parametrize("format", QUANTIZERS)
def test_quantize_frees_each_weight_and_agrees_with_the_cpu(format):
    model = wide_model("llama").to(GPU, torch.float16)
    before = torch.cuda.memory_allocated()
    saved = 0.4 * sum(each.nbytes for name, each in model.named_parameters() if "_proj" in name)
    lt_tuner.quantize(model, format, layers="*_proj")
    assert torch.cuda.memory_allocated() < before - saved
    on_cpu = lt_tuner.quantize(wide_model("llama").half(), format, layers="*_proj")
    assert_near(model(IDS.to(GPU)).logits, on_cpu(IDS).logits, 0.02)


@pytest.mark.parametrize("maker", MAKERS)
def test_safetensors_give_the_logits_of_their_decoded_weights(dispatcher, tmp_path, maker):
    expected = write_safetensors(tmp_path, maker)(IDS).logits
    assert_near(lt_tuner.load(tmp_path, dtype=torch.float16)(IDS.to(GPU)).logits, expected, 2**-8)
    assert dispatcher.stats()["defaults"] == 14


@pytest.mark.parametrize(
    ("packing", "scheme"),
    [
        ("awq", {"sym": False}),
        ("gptq", {"sym": False, "desc_act": True}),
        ("gptqmodel", {"sym": False, "group_size": 32}),
        ("compressed-tensors", {"bits": 8, "group_size": -1}),
    ],
    ids=str,
)
def test_integers_are_repacked_on_the_card(dispatcher, tmp_path, packing, scheme):
    expected = write_integers(tmp_path, packing, scheme, intermediate_size=352)(IDS).logits
    model = lt_tuner.load(tmp_path)
    assert_near(model(IDS.to(GPU)).logits, expected, 2**-8)
    assert dispatcher.stats()["defaults"] == 7
    assert same_bits(model.state_dict(), lt_tuner.load(tmp_path, "cpu").state_dict())


@needs_hopper
@torch.no_grad()
def test_accelerate_routes_a_model_that_transformers_loaded_in_fp8(dispatcher, tmp_path, recwarn):
    expected = write_safetensors(tmp_path, "transformers", "llama")(IDS).logits
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda", use_kernels=False)
    lt_tuner.accelerate(model)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    assert_near(model(IDS.to(GPU)).logits, expected, 2**-5)
    assert dispatcher.stats()["misses"] == 15
    assert not [each for each in recwarn if each.category is lt_tuner.LtTunerWarning]


def test_a_gguf_file_generates_transformers_logits_under_the_backend(tmp_path):
    model = lt_tuner.load(path := write_gguf(tmp_path / "model.gguf"), dtype=torch.float16)
    torch.compiler.reset()
    counters.clear()
    generated = model.generate(
        IDS.to(GPU),
        max_new_tokens=6,
        eos_token_id=None,
        cache_implementation="static",
        compile_config=CompileConfig(backend=BACKEND, fullgraph=True),
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = by_transformers(path)(generated.sequences[:, :-1].cpu()).logits[:, -6:]
    assert_near(torch.stack(generated.logits, 1), expected, 2**-7)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


def test_too_little_memory_is_a_clear_error_and_keeps_none(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", intermediate_size=2**17)
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**23) / total)
    try:
        with pytest.raises(UnsupportedError, match="too little free memory"):
            lt_tuner.load(path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() <= before
