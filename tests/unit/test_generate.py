"""`lt_tuner.generate` on a CPU, where the compiled step runs again in place of a graph's replay."""

import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._functorch._aot_autograd.utils import make_boxed_func

import lt_tuner
from lt_tuner.integrations import inductor as backend
from lt_tuner.integrations.transformers import generate, loop, short_prompts, step
from tests.attention_cases import decoder
from tests.generate_cases import Checks, prompt, same_as_stock, step_of


def run_again(model, cache, graphs, done):
    """Like a graph, it holds the tensors that the model has now, and does not keep it alive."""
    owner = weakref.ref(model)
    step.SplitModel(model)(cache, done)

    def replay():
        with torch.inference_mode(False), torch.no_grad():
            logits = step.SplitModel(owner())(cache)
        cache.length.add_(1)
        return logits

    return replay


def through_new_graphs(prompts, *arguments, logits=short_prompts.ShortPrompts.logits):
    """Keeps no stand-in for a graph, which would hold the model."""
    graphs = SimpleNamespace(capture=lambda run, *_: run)
    return logits(short_prompts.ShortPrompts(prompts._cache, graphs, prompts._longest), *arguments)


class TestOnACpu(Checks):
    @pytest.fixture(
        params=["gemma2", "mistral", "qwen3_moe", "gpt2"]
    )  # other tests have Llama, Qwen3 and Phi-3
    def family(self, request):
        return request.param

    @pytest.fixture
    def device(self, monkeypatch):
        as_it_is = partial(
            backend.compile_fx, inner_compile=lambda module, *_, **__: make_boxed_func(module.forward)
        )
        monkeypatch.setattr(backend, "compile_fx", as_it_is)
        monkeypatch.setattr(generate, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(step, "captured", run_again)
        monkeypatch.setattr(short_prompts.ShortPrompts, "logits", through_new_graphs)
        monkeypatch.setattr(step.Step, "finish", lambda self: None)
        monkeypatch.setattr(loop, "_after_this", lambda device: nullcontext())
        with torch._functorch.config.patch(enable_autograd_cache=False), torch.no_grad():
            yield "cpu"


def test_a_model_on_a_cpu_is_left_to_transformers():
    model = decoder("llama", torch.float32, "cpu")
    same_as_stock(model, **prompt(model), max_new_tokens=4)
    assert not step_of(model)


def test_anything_but_a_model_is_refused():
    with pytest.raises(lt_tuner.InputError, match="not str"):
        lt_tuner.generate("gpt2", torch.ones(1, 1))
