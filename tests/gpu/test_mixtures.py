"""Tiny mixtures of experts, against stock transformers."""

from functools import partial

import pytest
import torch
from transformers import CompileConfig

import lt_tuner
from lt_tuner.integrations.inductor import BACKEND
from lt_tuner.nn.experts_interface import route_under_backend
from tests import generate_cases, router_cases
from tests.checkpoint_data import IDS
from tests.experts_data import assert_logits_near, problems_run, tiny_mixture, with_experts_of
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
    lt_tuner.quantize(model, "fp8", layers="*.experts", quantize_x=False)
    with_experts_of(plain, model)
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


@pytest.mark.parametrize(
    ("family", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "int4"), ("qwen2_moe", "q8_0")]
)
def test_generate_captures_quantised_experts(dispatcher, family, format):
    model = lt_tuner.quantize(tiny_mixture(family, device=GPU), format, layers="*.experts")
    plain, given = with_experts_of(tiny_mixture(family, device=GPU), model), generate_cases.prompt(model)
    generate_cases.assert_follows_the_model(plain, given, generate_cases.follows(model, given))
    assert dispatcher.stats()["defaults"] >= problems_run(dispatcher, "experts") > 0


@pytest.mark.parametrize(
    ("name", "tokens", "experts"),
    list(zip(router_cases.FUSED, (1, 77, 300, 9, 4), (128, 40, 520, 32, 8), strict=True)),
)
def test_a_routers_tail_chooses_as_torch_does_among_ties(dispatcher, name, tokens, experts):
    run, given = (
        partial(router_cases.layer, router_cases.FUSED[name]),
        router_cases.inputs(tokens, experts, GPU),
    )
    compiled = torch.compile(run, backend=BACKEND, fullgraph=True)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(compiled(*given), run(*given), rtol=0.02, atol=1e-6, equal_nan=True)
        given[0][0, 1] = torch.nan
