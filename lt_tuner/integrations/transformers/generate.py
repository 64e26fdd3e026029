"""`lt_tuner.generate`, and the calls that it leaves to transformers."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from lt_tuner.adapters.pytorch import autocast_dtype
from lt_tuner.errors import InputError
from lt_tuner.integrations.transformers.text import Prompt, encoded

DEVICE_TYPES = ("cuda",)
_OTHER_LOOPS = ("assistant_model", "custom_generate", "synced_gpus", "token_healing")
_STATIC_CACHES = ("static", "hybrid", "sliding_window")


def generate(model: Any, input_ids: torch.Tensor | Prompt | None = None, **kwargs: Any) -> Any:
    """`model.generate(input_ids, **kwargs)`, with each decode step replayed as one CUDA graph.

    The first call for a model and batch size compiles. Beams, CPUs and whatever else the graph cannot do are
    left to `model.generate` itself. Given text or a chat's messages, it returns the new text. That and
    `stop_strings` use the checkpoint's own tokeniser, unless `tokenizer` is given.
    """
    if not (isinstance(model, torch.nn.Module) and callable(getattr(model, "generate", None))):
        raise InputError(f"generate takes a transformers model that can generate, not {type(model).__name__}")
    from transformers import StopStringCriteria

    from lt_tuner.checkpoints.tokenizer import tokenizer_of
    from lt_tuner.integrations.transformers.loop import DeclinedError, decode

    def setting(name: str) -> Any:
        configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
        found = (value for each in configs if (value := getattr(each, name, None)) is not None)
        return kwargs.get(name, next(found, None))

    own: Any = model
    if (isinstance(input_ids, str | list | tuple) or setting("stop_strings")) and kwargs.get(
        "tokenizer"
    ) is None:
        kwargs["tokenizer"] = tokenizer_of(model)
    if isinstance(input_ids, str | list | tuple):
        if kwargs.get("return_dict_in_generate") or (setting("num_return_sequences") or 1) > 1:
            raise InputError("a prompt of text gets one answer, as text: for more, pass its ids")
        inputs = {name: each.to(own.device) for name, each in encoded(kwargs["tokenizer"], input_ids).items()}
        kwargs = inputs | kwargs | {"return_dict_in_generate": False}
        (ids,) = generate(model, **kwargs)
        start = 0 if own.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return kwargs["tokenizer"].decode(ids[start:], skip_special_tokens=True)
    if input_ids is not None:
        kwargs["inputs"] = input_ids
    stop_strings, device, ids = (
        setting("stop_strings"),
        own.device,
        kwargs.get("inputs", kwargs.get("input_ids")),
    )
    home = ids.device if isinstance(ids, torch.Tensor) else device
    if (
        device.type in DEVICE_TYPES
        and not (
            autocast_dtype(device.type) or own.config.is_encoder_decoder or any(map(setting, _OTHER_LOOPS))
        )
        and setting("cache_implementation") in (None, "dynamic", *_STATIC_CACHES)
        # The caller's own code may have tensors beside its inputs.
        and (home == device or not (kwargs.get("logits_processor") or kwargs.get("stopping_criteria")))
    ):
        changed = {
            name: each.to(device) if isinstance(each, torch.Tensor) else each
            for name, each in kwargs.items()
            if name != "streamer"
        }
        changed |= {name: None for name in ("stop_strings", "cache_implementation") if setting(name)}
        if stop_strings:  # transformers hides the tokenizer when a loop is not its own
            criterion = StopStringCriteria(kwargs["tokenizer"], stop_strings)
            changed["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), criterion]
        has_cache = any(kwargs.get(name) is not None for name in ("past_key_values", "cache"))
        with suppress(DeclinedError):
            return own.generate(
                **changed, custom_generate=partial(decode, kwargs.get("streamer"), has_cache, home)
            )
    return own.generate(**kwargs)
