"""`lt_tuner.generate` with real CUDA graphs, and the command that times it."""

import gc
import json

import pytest
import torch

import lt_tuner
from tests.attention_cases import DECODERS, decoder
from tests.backend_cases import quantised_llama, with_lora
from tests.checkpoint_data import Kind, write_gguf
from tests.generate_cases import Checks, follows, prompt, same_as_stock, step_of
from tests.gpu.pinning import GPU
from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore:.*the backend leaves:lt_tuner.LtTunerWarning")


class TestOnAGpu(Checks):
    @pytest.fixture(params=DECODERS)
    def family(self, request):
        return request.param

    @pytest.fixture
    def device(self):
        with torch.no_grad():
            yield GPU


@pytest.mark.parametrize("kind", ["fp8", "gguf", "int4"])
def test_a_quantised_model_gives_its_own_logits(tmp_path, kind):
    model = quantised_llama(kind, tmp_path, GPU)
    with torch.no_grad():
        follows(model, prompt(model, 1), 8, eos_token_id=None, do_sample=False)
    assert list(map(bool, step_of(model).prompts._captured.values())) == [True]


@pytest.mark.parametrize("kind", ["Q4_0", "IQ4_XS"])
def test_a_gemma_whose_embedding_stays_in_its_blocks(tmp_path, kind):
    options = {"kind_of": lambda *_: Kind[kind], "head_dim": 256, "sliding_window": 4096}
    model = lt_tuner.load(write_gguf(tmp_path / "model.gguf", "gemma2", **options), GPU, torch.float16)
    with torch.no_grad():
        follows(model, prompt(model, 1), 8, eos_token_id=None, do_sample=False)


def test_a_model_with_unmerged_lora():
    model = with_lora("int4", GPU)
    with torch.no_grad():
        follows(model.get_base_model(), prompt(model, 1), 8, eos_token_id=None, do_sample=False)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_short_prompts_of_any_length_share_a_few_graphs(attention):
    model = decoder("llama", torch.float16, GPU)
    model.set_attn_implementation(attention)
    with torch.no_grad():
        for length in (100, 11, 64, 4, 65, 11):
            follows(model, prompt(model, length=length))
    graphs = step_of(model).prompts._captured
    assert set(graphs) == {16, 64, 128}
    assert attention == "eager" or all(graphs.values())  # 5.17 copies a zero from the host for eager's mask


def test_a_prompt_on_the_host_is_answered_there():
    model = decoder("llama", torch.float32, GPU)
    options = {"max_new_tokens": 6, "suppress_tokens": [3]}
    found = lt_tuner.generate(model, **{name: each.cpu() for name, each in prompt(model).items()}, **options)
    assert step_of(model)
    assert torch.equal(found, model.generate(**prompt(model), **options).cpu())


def test_a_moved_model_leaves_no_memory_on_the_card():
    def round_trip():
        lt_tuner.generate(model.to(GPU), **prompt(model), max_new_tokens=900)
        model.cpu()
        gc.collect()
        return torch.cuda.memory_allocated()

    model = decoder("llama", torch.float16, "cpu")
    before = round_trip()
    lt_tuner.generate(model.to(GPU), **prompt(model), max_new_tokens=900)
    assert torch.cuda.memory_allocated() > before + 2 * 2 * 2 * 2 * 900 * 32 * 2
    assert round_trip() == before


def test_bench_compares_a_folder_with_stock(tmp_path):
    decoder("qwen3", torch.bfloat16, "cpu").save_pretrained(tmp_path)
    done = python("-m", "lt_tuner", "bench", str(tmp_path), "--batch", "2", "--new-tokens", "24", "--json")
    assert done.returncode == 0, done.stderr
    (found,) = json.loads(done.stdout)["results"]
    assert found["ours"]["tokens_a_second"] > found["stock"]["tokens_a_second"] > 0
    assert 0 < found["logits_error"] < 0.05


@torch.library.custom_op("lt_tuner_tests::by_the_host", mutates_args=[])
def by_the_host(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs().max().item())


by_the_host.register_fake(lambda x: torch.empty_like(x))


class ByTheHost(torch.nn.Module):
    def forward(self, x):
        return by_the_host(x)


def test_a_step_that_waits_for_the_gpu_is_left_to_transformers():
    model = decoder("llama", torch.float32, GPU)
    model.model.layers[0].mlp.act_fn = ByTheHost().eval()
    with pytest.warns(lt_tuner.LtTunerWarning, match="reads results on the host"):
        same_as_stock(model, **prompt(model), max_new_tokens=5, do_sample=True)
