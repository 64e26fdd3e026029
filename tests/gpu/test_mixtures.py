"""Tiny mixtures of experts, against stock transformers."""

import pytest
import torch
from transformers import CompileConfig

import lt_tuner
from lt_tuner.integrations.inductor import BACKEND
from lt_tuner.nn.experts_interface import route_under_backend
from tests.checkpoint_data import IDS
from tests.experts_data import assert_logits_near, problems_run, tiny_mixture
from tests.gpu.pinning import GPU
from tests.models import MIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    route_under_backend()  # another test's file may have imported the backend before transformers
    torch.compiler.reset()


@pytest.mark.parametrize("family", MIXTURES)
def test_accelerate_and_then_fp8(dispatcher, family):
    model, ids = tiny_mixture(family, device=GPU), torch.randint(101, (2, 40), device=GPU)
    expected = model(ids).logits
    assert_logits_near(lt_tuner.accelerate(model)(ids).logits, expected)
    assert problems_run(dispatcher, "experts") == 2
    plain = tiny_mixture(family, device=GPU)
    lt_tuner.quantize(model, "fp8", layers="*.experts")
    for ours, theirs in zip(model.model.layers, plain.model.layers, strict=True):
        torch._foreach_copy_(list(theirs.mlp.experts.parameters()), list(ours.mlp.experts.dequantize()))
    for tokens in (ids, ids[:1, :3]):
        assert_logits_near(model(tokens).logits, plain(tokens).logits)
    assert dispatcher.stats()["defaults"] >= problems_run(dispatcher, "experts") == 6


@pytest.mark.parametrize("family", MIXTURES)
def test_the_backend_needs_no_accelerate(dispatcher, family):
    model, ids = tiny_mixture(family, device=GPU), IDS.to(GPU)
    with torch.no_grad():
        result = torch.compile(model, backend=BACKEND, fullgraph=True)(ids, use_cache=False).logits
    assert problems_run(dispatcher, "experts") == 2
    assert_logits_near(result, model(ids).logits)


def test_generate_under_the_backend(dispatcher):
    model = tiny_mixture("qwen3_moe", device=GPU)
    settings = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found = model.generate(
        IDS.to(GPU), cache_implementation="static", compile_config=CompileConfig(backend=BACKEND), **settings
    )
    assert "experts 1x256x64 bf16 nt silu experts=4 top_k=2" in dispatcher.stats()["problems"]
    assert_logits_near(torch.stack(found.logits, 1), model(found.sequences).logits[:, -7:-1])


def test_gpt_oss_is_left_to_transformers_but_for_its_grouped_products(dispatcher):
    model, ids = tiny_mixture("gpt_oss", device=GPU, experts_implementation="grouped_mm"), IDS.to(GPU)
    with torch.no_grad():
        result = torch.compile(model, backend=BACKEND, fullgraph=True)(ids, use_cache=False).logits
    assert (problems_run(dispatcher, "experts"), problems_run(dispatcher, "grouped_matmul")) == (0, 4)
    assert_logits_near(result, model(ids).logits)
