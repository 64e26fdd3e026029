"""Times a model's generation by the clock, under `model.generate` and under `lt_tuner.generate`."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import nn

from lt_tuner.adapters.huggingface import conv1d, is_experts
from lt_tuner.cuda.device import peak_bytes_a_second
from lt_tuner.errors import InputError
from lt_tuner.integrations.transformers.generate import generate
from lt_tuner.integrations.transformers.text import Prompt, encoded
from lt_tuner.nn.linear import QuantizedLinear
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.quantized_experts import QuantizedExperts
from lt_tuner.problems.experts import share_in_use

_RUNS, _ENOUGH_S = 3, 4.0  # the median of so many, unless they take longer than this
_COMPARED_TOKENS = 16
_COMPARED_SEQUENCES = 4


@dataclass(frozen=True)
class Timing:
    tokens_a_second: float  # with the prompt's time
    first_token_s: float
    first_call_s: float  # for two tokens, with any compiling
    peak_bytes: int
    bandwidth: float  # a step's weights, keys and values over its time, as a share of the card's rating


@dataclass(frozen=True)
class Comparison:
    """A timing is None where the card's memory was too small."""

    batch: int
    stock: Timing | None
    ours: Timing | None
    logits_error: float | None  # the norm of our logits' difference from stock's, over that of stock's
    same_top_token: float | None


@dataclass(frozen=True)
class Report:
    prompt: int  # tokens
    new_tokens: int
    answer: str | None
    results: list[Comparison]


def compare(
    model: Any, batches: Sequence[int], given: int | str, new_tokens: int, note: Callable[[str], None]
) -> Report:
    """Takes a count of random tokens, or text, which is a chat's first message if the model has a template.

    Stock runs last, since it has 16-bit weights in place of any quantised ones, as transformers would.
    """
    chat, prompt = _as_chat(model, given) if isinstance(given, str) else (None, given)
    length = prompt if isinstance(prompt, int) else prompt.shape[1]
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} is no decoder-only language model")
    if length + new_tokens > (
        most := getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    ):
        raise InputError(
            f"the model has {most:,} positions, too few for {length:,} and {new_tokens:,} new tokens"
        )
    prompts = {
        batch: random_prompt(model, batch, prompt)
        if isinstance(prompt, int)
        else prompt.repeat(batch, 1).to(model.device)
        for batch in batches
    }
    ours, chosen, found = {}, {}, []
    for batch, ids in prompts.items():
        note(f"lt-tuner, batch {batch}")
        ours[batch] = _if_it_fits(timed, model, partial(generate, model), ids, new_tokens)
        chosen[batch] = ours[batch] and _if_it_fits(
            _our_logits, model, ids, min(new_tokens, _COMPARED_TOKENS)
        )
    # Any earlier, it would take the compiling out of the first call's time.
    reply = partial(generate, max_new_tokens=new_tokens, do_sample=False)
    answer = _if_it_fits(reply, model, chat) if chat else None
    fits = _if_it_fits(_as_stock, model)
    for batch, ids in prompts.items():
        note(f"stock, batch {batch}")
        stock = fits and _if_it_fits(timed, model, model.generate, ids, new_tokens)
        agreement = fits and (own := chosen[batch]) and _if_it_fits(_agreement, model, *own)
        found.append(Comparison(batch, stock, ours[batch], *(agreement or (None, None))))
    return Report(length, new_tokens, answer, found)


def _as_chat(model: Any, text: str) -> tuple[Prompt, torch.Tensor]:
    from lt_tuner.checkpoints.tokenizer import tokenizer_of

    tokenizer = tokenizer_of(model)
    prompt: Prompt = [{"role": "user", "content": text}] if tokenizer.chat_template else text
    return prompt, encoded(tokenizer, prompt)["input_ids"]


def random_prompt(model: Any, batch: int, tokens: int) -> torch.Tensor:
    vocabulary, dice = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(tokens)
    return torch.randint(vocabulary, (batch, tokens), generator=dice).to(model.device)


def timed(model: Any, call: Callable[..., Any], ids: torch.Tensor, new_tokens: int, **options: Any) -> Timing:
    def seconds(count: int) -> float:
        started = time.perf_counter()
        sequences = call(ids, **(_greedy(ids, count) | options)).cpu()
        if sequences.shape[1] != ids.shape[1] + count:
            raise InputError("the model's generation_config stops it early")
        return time.perf_counter() - started

    def typical(count: int) -> float:
        times: list[float] = []
        while len(times) < _RUNS and sum(times) < _ENOUGH_S:
            times.append(seconds(count))
        return median(times)

    first_call = seconds(2)
    seconds(new_tokens)  # cuDNN's attention plans each length of stock's cache on first sight
    gc.collect()
    torch.cuda.reset_peak_memory_stats(model.device)
    whole, first_token = typical(new_tokens), typical(1)
    step_bytes = weight_bytes(model, len(ids)) + len(ids) * _cache_bytes(
        model, ids.shape[1] + new_tokens // 2
    )
    bandwidth = (
        step_bytes * (new_tokens - 1) / (whole - first_token) / peak_bytes_a_second(model.device.index)
    )
    peak = torch.cuda.max_memory_allocated(model.device)
    return Timing(len(ids) * new_tokens / whole, first_token, first_call, peak, bandwidth)


def weight_bytes(model: Any, tokens: int = 1) -> int:
    """Counts the weights that a step reads, with experts under even routing."""

    def of_layers() -> Iterator[float]:
        for layer in {*model.get_decoder().modules(), model.get_output_embeddings()} - {None}:
            if isinstance(layer, QuantizedModule):
                size = sum(each.nbytes for each in layer.quantized_weights)
            else:
                size = sum(each.nbytes for each in layer.parameters(recurse=False))
            if is_experts(layer) or isinstance(layer, QuantizedExperts):
                count = (
                    layer.quantized_weights[0].shape[0]
                    if isinstance(layer, QuantizedModule)
                    else len(next(layer.parameters()))
                )
                top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", count)
                yield size * share_in_use(count, top_k, tokens)
            elif isinstance(layer, (nn.Linear, conv1d() or nn.Linear)):
                yield size

    return round(sum(of_layers()))


def _cache_bytes(model: Any, tokens: int) -> int:
    from lt_tuner.integrations.transformers.probe import cache_after_a_token

    layers = cache_after_a_token(model).layers
    return sum(
        (each.keys.nbytes + each.values.nbytes) * min(tokens, getattr(each, "sliding_window", tokens))
        for each in layers
        if isinstance(getattr(each, "keys", None), torch.Tensor)
    )


def _greedy(ids: torch.Tensor, count: int) -> dict[str, Any]:
    unset = dict.fromkeys(
        ("eos_token_id", "temperature", "top_p", "top_k", "repetition_penalty", "stop_strings")
    )
    return {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": count,
        "do_sample": False,
        "num_beams": 1,
        **unset,
    }


def _our_logits(model: Any, ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    result = generate(model, ids, **_greedy(ids, count), return_dict_in_generate=True, output_logits=True)
    logits = torch.stack([each[:_COMPARED_SEQUENCES].cpu() for each in result.logits], 1)
    return result.sequences[:_COMPARED_SEQUENCES], logits


def _agreement(model: Any, sequences: torch.Tensor, logits: torch.Tensor) -> tuple[float, float]:
    """Stock is given the tokens that we chose, so that one near tie does not part the two for good."""
    with torch.no_grad():
        stock = (
            model(sequences[:, :-1], logits_to_keep=logits.shape[1])
            .logits[:, -logits.shape[1] :]
            .float()
            .cpu()
        )
    is_same = logits.argmax(-1) == stock.argmax(-1)
    return float((logits - stock).norm() / stock.norm()), float(is_same.float().mean())


def _as_stock(model: Any) -> bool:
    """Decodes the quantised linear layers, and frees the captured step."""
    from lt_tuner.integrations.transformers.steps import forget

    forget(model)
    for name in [name for name, each in model.named_modules() if isinstance(each, QuantizedLinear)]:
        layer = model.get_submodule(name)
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(layer.dequantize(layer.dtype), False), layer.bias
        model.set_submodule(name, plain)
    return True


def _if_it_fits(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except torch.OutOfMemoryError:
        return None
