"""Turns text or a chat into a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from lt_tuner.errors import InputError, first_line

Prompt = str | Sequence[Mapping[str, Any]]


def encoded(tokenizer: Any, prompt: Prompt) -> dict[str, Any]:
    """Returns the ids and the mask of text to continue, or of a chat to answer."""
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    elif not (prompt and all(isinstance(each, Mapping) and "role" in each for each in prompt)):
        raise InputError("a prompt is a tensor of ids, text, or a list of messages with a role and content")
    elif not tokenizer.chat_template:
        raise InputError("this model's tokeniser has no chat template, so give its prompt as text")
    else:
        try:
            inputs = tokenizer.apply_chat_template(
                list(prompt), add_generation_prompt=True, return_tensors="pt"
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template refuses these messages: {first_line(error)}") from None
    if not inputs["input_ids"].numel():
        raise InputError("the prompt has no tokens")
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}
