"""Greedy search and sampling, with the GPU always one step ahead of the host."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from lt_tuner.adapters import huggingface
from lt_tuner.integrations.transformers import steps
from lt_tuner.integrations.transformers.step import Step

_PER_STEP = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}


class DeclinedError(Exception):
    """The call is one for transformers' own loop, and nothing of it has happened yet."""


def decode(
    streamer: Any,
    has_cache: bool,
    home: torch.device,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Takes the place of transformers' `_sample`, and returns the sequences on the `home` device.

    With `has_cache`, the cache is the caller's.
    """
    config, name = generation_config, huggingface.cache_argument(model)
    cache: Any = model_kwargs.get(name)
    given = {key for key, value in model_kwargs.items() if not _is_unset(value)}
    if (
        config.get_generation_mode() not in ("greedy_search", "sample")
        or (config.output_attentions or config.output_hidden_states or not config.use_cache)
        or not {name, "position_ids"} <= given <= {name, *_PER_STEP}
        or type(cache) is not DynamicCache
        or cache.offloading
    ):
        raise DeclinedError
    mask = model_kwargs.get("attention_mask")
    prompt = model_kwargs["position_ids"].shape[-1] if mask is None else mask.shape[-1]
    room = (stopping_criteria.max_length or config.max_length) - input_ids.shape[1]
    with steps.borrowed(model, len(input_ids), prompt, prompt + room) as step:
        if step is None:
            raise DeclinedError
        if streamer is not None:
            streamer.put(input_ids.cpu())
        is_kept = has_cache or config.return_dict_in_generate
        with steps.LOCK:
            logits = _prefill(model, step, input_ids, config, model_kwargs, is_kept)
        first = step.length
        sequences, outputs = _extend(
            model, step, input_ids, logits, logits_processor, stopping_criteria, config, streamer
        )
        if is_kept and (count := sequences.shape[1] - input_ids.shape[1] - 1):
            step.cache.append_to(cache, first, first + count)
    if streamer is not None:
        streamer.end()
    sequences = sequences.to(home)
    if not config.return_dict_in_generate:
        return sequences
    outputs |= {"sequences": sequences, name: cache}
    return GenerateDecoderOnlyOutput(**outputs)


def _is_unset(value: object) -> bool:
    """Whether a model's argument asks for nothing, as a vision model's empty table of images does."""
    return value is None or value is False or (isinstance(value, dict) and not value)


def _prefill(
    model: Any, step: Step, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any], is_kept: bool
) -> torch.Tensor:
    """Runs the prompt as transformers does, gives the step its keys and values, and returns its logits."""
    cache, length = model_kwargs[huggingface.cache_argument(model)], input_ids.shape[1]
    mask, positions = model_kwargs.get("attention_mask"), model_kwargs["position_ids"]

    def only_in_the_step(keys: torch.Tensor, values: torch.Tensor, index: int, *_: Any, **__: Any) -> Any:
        step.cache.write(index, keys, values, keys.shape[2])
        return keys, values

    def forward(input_ids: torch.Tensor, **changed: Any) -> Any:
        return huggingface.prefill(model, input_ids, config, model_kwargs | changed).logits[:, -1]

    logits = None
    if not cache.get_seq_length() and config.prefill_chunk_size is None:
        cache.update = only_in_the_step
        try:
            if "logits_to_keep" in model_kwargs:
                logits = step.prompts.logits(forward, input_ids, positions, mask)
            if logits is None and not is_kept:
                logits = forward(input_ids)
        finally:
            del cache.update
    if logits is None:
        logits, length = forward(input_ids), cache.get_seq_length()
        step.start(model, length, mask, positions[:, -1:] + 1)
        for index, layer in enumerate(cache.layers):
            step.cache.write(index, layer.keys, layer.values, length)
    else:
        step.start(model, length, mask, positions[:, -1:] + 1)
        if is_kept:
            step.cache.append_to(cache, 0, length)
    return logits


def _extend(
    model: Any,
    step: Step,
    ids: torch.Tensor,
    logits: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Returns the finished sequences, and the scores and logits that the config asks for."""
    outputs: dict[str, Any] = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    is_plain = not (processors or config.do_sample or outputs)
    pads = len(ids) > 1 and any(hasattr(each, "eos_token_id") for each in criteria)
    pad = huggingface.pad_token(config).to(ids.device) if pads else None
    unfinished, longest = torch.ones(len(ids), dtype=torch.bool, device=ids.device), criteria.max_length
    tokens, greedy = step.cache.ids[:, 0], logits.argmax(-1)
    while True:
        if not is_plain:
            logits = logits.to(torch.float32, copy=True)
            scores = processors(ids, logits)
            outputs = {
                name: (*each, scores if name == "scores" else logits) for name, each in outputs.items()
            }
        with steps.LOCK:
            if config.do_sample:
                chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0]
            else:
                chosen = greedy if is_plain else scores.argmax(-1)
            tokens.copy_(chosen) if pad is None else torch.where(unfinished, chosen, pad, out=tokens)
            beside = _after_this(step.device)
            if longest is None or ids.shape[1] + 1 < longest:
                logits, greedy = step.advance(model)
        with beside:
            ids = torch.cat([ids, tokens[:, None]], -1)
            unfinished = unfinished & ~criteria(ids, outputs.get("scores"))
            on_host, goes_on = tokens.to("cpu", copy=True), unfinished.cpu().any()
        if streamer is not None:
            streamer.put(on_host)
        if not goes_on:
            return ids.clone(), outputs


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _after_this(device: torch.device) -> Any:
    """Returns a context whose work follows what is queued now, beside what is queued later."""

    @contextmanager
    def beside() -> Iterator[None]:
        stream.wait_event(event)
        with torch.cuda.stream(stream):
            yield

    stream, event = _side_stream(device), torch.cuda.current_stream(device).record_event()
    return beside()
