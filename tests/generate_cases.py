"""Checks of `lt_tuner.generate` against `model.generate`, for any device."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import (
    DynamicCache,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    LogitsProcessor,
    StoppingCriteria,
)

import lt_tuner
from lt_tuner.integrations.transformers import step, steps
from tests import hub_kernels
from tests.attention_cases import decoder

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.5] * 4,
    "long_factor": [4.0] * 4,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 32,
}


def prompt(model, batch=2, length=11):
    ids = torch.randint(1, 100, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:2, :3] = 0
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def step_of(model):
    return steps._kept[model].step if model in steps._kept else None


def assert_follows_the_model(model, given, result):
    """Each step's logits are those of one stock pass over the tokens that it chose, so no tie matters."""
    first, sequences = given["input_ids"].shape[1], result.sequences
    mask = torch.nn.functional.pad(given["attention_mask"], (0, sequences.shape[1] - first), value=1)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    expected = model(sequences, attention_mask=mask, position_ids=positions).logits[:, first - 1 : -1].float()
    found = torch.stack(result.logits, 1)
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    tolerance = 0.1 if model.dtype == torch.bfloat16 else 0.02
    # Rounding may send a token of a mixture to another expert.
    assert (
        errors.quantile(0.8) if hasattr(model.config, "num_experts_per_tok") else errors.max()
    ) < tolerance
    assert torch.equal(found.argmax(-1), sequences[:, first:])


def follows(model, given, new_tokens=12, **options):
    options |= {"max_new_tokens": new_tokens, "return_dict_in_generate": True, "output_logits": True}
    result = lt_tuner.generate(model, **given, **options)
    assert step_of(model)
    assert_follows_the_model(model, given, result)
    return result


def same_as_stock(model, **options):
    torch.manual_seed(1)
    expected = model.generate(**options)
    torch.manual_seed(1)
    assert torch.equal(lt_tuner.generate(model, **options), expected)
    return expected


class Calls(LogitsProcessor, StoppingCriteria):
    """Notes what it is given as a streamer, a processor and a criterion, and fails at a chosen call."""

    def __init__(self, fail_at=None, error=None):
        self.seen, self.fail_at, self.error = [], fail_at, error

    def put(self, tokens):
        self.seen.append(("put", tokens.device.type, tokens.tolist()))
        if len(self.seen) == self.fail_at:
            raise self.error

    def end(self):
        self.seen.append("end")

    def __call__(self, ids, scores):
        self.seen.append(("called", ids.tolist()))
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device) if scores is None else scores


class Checks:
    """A subclass gives the fixtures `device` and `family`. In fp32, tokens can be compared exactly."""

    @pytest.fixture
    def model(self, device):
        return decoder("llama", torch.float32, device)

    def test_each_family_gives_stock_logits(self, device, family):
        # In fp16, transformers' own experts read their routing on the host.
        model = decoder(family, torch.bfloat16 if family == "gpt_oss" else torch.float16, device)
        given = prompt(model)
        result = follows(model, given)
        assert torch.equal(lt_tuner.generate(model, **given, max_new_tokens=12), result.sequences)

    def test_other_lengths_and_a_growing_cache_compile_nothing(self, device, monkeypatch):
        monkeypatch.setattr(step, "_MOST_AHEAD", 16)
        monkeypatch.setattr(step, "_SLOT_MULTIPLE", 16)
        model = decoder("gemma3_text", torch.float16, device, sliding_window=40)
        follows(model, prompt(model), 3)
        graphs = counters["stats"]["unique_graphs"]
        follows(model, prompt(model, length=5), 70)
        follows(model, prompt(model, length=90))
        follows(model, prompt(model, length=4), 1)
        assert counters["stats"]["unique_graphs"] == graphs

    def test_one_graph_serves_all_layers(self, device):
        model = decoder("qwen3", torch.float16, device, num_hidden_layers=4)
        graphs = counters["stats"]["unique_graphs"]
        follows(model, prompt(model, 3))
        assert counters["stats"]["unique_graphs"] == graphs + 3

    def test_a_chat_goes_on_from_its_cache(self, device):
        model = decoder("gemma3_text", torch.float16, device)
        given, cache = prompt(model), DynamicCache(config=model.config)
        for _ in range(3):
            sequences = follows(model, given, past_key_values=cache).sequences
            assert cache.get_seq_length() == sequences.shape[1] - 1
            ids = torch.cat([sequences, sequences[:, 3:6]], 1)
            mask = torch.ones_like(ids)
            mask[1, :3] = 0
            given = {"input_ids": ids, "attention_mask": mask}

    def test_long_rope_is_captured_below_its_switch(self, device):
        options = {"rope_parameters": dict(LONG_ROPE), "head_dim": 16, "original_max_position_embeddings": 32}
        model = decoder("phi3", torch.float32, device, **options)
        follows(model, prompt(model))
        same_as_stock(model, **prompt(model, length=40), max_new_tokens=4)

    def test_stop_tokens_padding_and_calls_are_transformers(self, model):
        given = {**prompt(model), "max_new_tokens": 20, "pad_token_id": 0}
        free = same_as_stock(model, **given)[:, 11:]
        for stops in ([free[0, 3], free[1, 7]], free[:, 0], [free[1, 0]]):
            found, expected = Calls(), Calls()
            given["eos_token_id"] = [int(each) for each in stops]
            sequences = same_as_stock(model, **given)
            lt_tuner.generate(model, **given, streamer=found)
            model.generate(**given, streamer=expected)
            assert found.seen == expected.seen
            calls = Calls()
            lt_tuner.generate(model, **given, logits_processor=[calls], stopping_criteria=[calls])
            lengths = range(11, sequences.shape[1])
            assert calls.seen == [
                ("called", sequences[:, : n + more].tolist()) for n in lengths for more in (0, 1)
            ]
        assert step_of(model)

    def test_sampling_and_processors_are_transformers(self, model):
        given = {**prompt(model), "max_new_tokens": 9}
        same_as_stock(model, **given, do_sample=True, temperature=0.7, top_p=0.9)
        same_as_stock(model, **given, repetition_penalty=1.5, no_repeat_ngram_size=2)
        same_as_stock(model, **prompt(model, 1), max_new_tokens=9, do_sample=True, num_return_sequences=2)
        same_as_stock(model, **given, cache_implementation="static", disable_compile=True)
        assert step_of(model)

    def test_stop_strings(self, model):
        from tokenizers import Tokenizer, decoders, models
        from transformers import PreTrainedTokenizerFast

        letters = [*"abcdef", *map(chr, range(0x4E00, 0x4E00 + 95))]
        inner = Tokenizer(models.BPE({each: at for at, each in enumerate(letters)}, []))
        inner.decoder = decoders.Fuse()
        tokenizer, given = (
            PreTrainedTokenizerFast(tokenizer_object=inner),
            {**prompt(model, 1), "max_new_tokens": 12},
        )
        stop = tokenizer.decode(model.generate(**given)[0, 14:16])
        assert same_as_stock(model, **given, stop_strings=[stop], tokenizer=tokenizer).shape[1] <= 16
        model.generation_config.stop_strings = [stop]
        assert same_as_stock(model, **given, tokenizer=tokenizer).shape[1] <= 16
        assert step_of(model)

    @pytest.mark.parametrize(
        "options", [{"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 2}], ids=str
    )
    def test_other_loops_are_left_to_transformers(self, model, options):
        same_as_stock(model, **prompt(model, 1), max_new_tokens=5, **options)
        assert not step_of(model)

    def test_a_hook_is_still_called_for_each_token(self, model):
        calls = []
        model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
        with pytest.warns(lt_tuner.LtTunerWarning, match="has hooks"):
            lt_tuner.generate(model, **prompt(model), max_new_tokens=5)
        assert len(calls) == 5

    @pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
    def test_an_interrupted_call_leaves_nothing_behind(self, model, error):
        with pytest.raises(error):
            lt_tuner.generate(model, **prompt(model), max_new_tokens=9, streamer=Calls(4, error))
        same_as_stock(model, **prompt(model, length=7), max_new_tokens=9)

    def test_two_threads_at_once(self, model):
        barrier, results = threading.Barrier(2, timeout=120), {}

        class InStep(Calls):
            def put(self, tokens):
                barrier.wait()

        def run(length):
            results[length] = lt_tuner.generate(
                model, **prompt(model, length=length), max_new_tokens=9, streamer=InStep()
            )

        lt_tuner.generate(model, **prompt(model), max_new_tokens=2)
        threads = [threading.Thread(target=run, args=[length]) for length in (6, 13)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        for length in (6, 13):
            assert torch.equal(
                results[length], model.generate(**prompt(model, length=length), max_new_tokens=9)
            )

    def test_new_weights_are_used(self, model):
        given = {**prompt(model), "max_new_tokens": 9}
        results = [same_as_stock(model, **given)]
        first, layer = step_of(model), model.model.layers[1].mlp.down_proj
        layer.weight.mul_(-2)
        results.append(same_as_stock(model, **given))
        assert step_of(model) is first
        old, layer.weight.data = layer.weight.data, torch.randn_like(layer.weight)
        results.append(same_as_stock(model, **given))
        model.model.layers[0].mlp = copy.deepcopy(model.model.layers[1].mlp)
        results.append(same_as_stock(model, **given))
        assert len({str(each) for each in results}) == 4
        assert old.any()

    def test_a_switched_adapter_is_used(self, model):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(
            r=4, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        )
        adapted, given = peft.get_peft_model(model, config), {**prompt(model), "max_new_tokens": 9}
        adapted.add_adapter("other", config)
        results = [same_as_stock(adapted.eval(), **given)]
        adapted.set_adapter("other")
        results.append(same_as_stock(adapted, **given))
        with adapted.disable_adapter():
            results.append(same_as_stock(adapted, **given))
        assert step_of(model)
        assert len({str(each) for each in results}) == 3

    def test_a_step_goes_with_its_model(self, device):
        model = decoder("llama", torch.float32, device)
        with torch.inference_mode():
            lt_tuner.generate(model, **prompt(model), max_new_tokens=3)
        lt_tuner.generate(model, **prompt(model), max_new_tokens=3)
        cache = weakref.ref(step_of(model).cache.layers[0][0])
        model.double()
        gc.collect()
        assert cache() is None
        lt_tuner.generate(model.float(), **prompt(model), max_new_tokens=3)
        held = [weakref.ref(each) for each in (step_of(model).cache.layers[0][0], *model.parameters())]
        del model
        gc.collect()
        assert not any(each() is not None for each in held)

    def test_a_vision_model_is_captured_for_text(self, device):
        text = decoder("gemma3_text", torch.float16, "cpu").config.to_dict()
        vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
        model = Gemma3ForConditionalGeneration(
            Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        )
        follows(model.to(device, torch.float16).eval(), prompt(model), eos_token_id=None)

    @pytest.mark.parametrize("kind", ["hub kernels", "accelerated"])
    def test_layers_with_other_forwards_share_a_graph_too(self, device, kind, tmp_path, monkeypatch):
        if kind == "accelerated":
            model = lt_tuner.accelerate(decoder("llama", torch.float16, device))
        else:
            model, _ = hub_kernels.llama_with_kernels(tmp_path, device, monkeypatch)
        graphs = counters["stats"]["unique_graphs"]
        follows(model, prompt(model, 5))
        first = step_of(model)
        follows(model, prompt(model, 5))
        assert counters["stats"]["unique_graphs"] <= graphs + 3
        assert step_of(model) is first
