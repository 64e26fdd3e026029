"""The stop tokens and the sampling defaults of a GGUF file."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from lt_tuner.checkpoints.gguf.metadata import Metadata

_TOKENIZER = "tokenizer.ggml."
_NO_TOKEN = (-1, 2**32 - 1)
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # the types of token that are never cut

# llama.cpp stops at the tokens that these keys name, and at those with these texts.
_STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_STOP_TEXTS = frozenset(
    [
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<eos>", "</s>", "<turn|>", "<|tool_response>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        # These end a completion in the middle of a file.
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ]
)
# With either pair, <|end|> ends one message of a turn that goes on.
_TURN_ENDS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})


def special_tokens(fields: Mapping[str, Any], title: str, vocabulary: int) -> dict[str, int | None]:
    """Returns the token ids of the model's config."""
    keys = Metadata(fields, title, _TOKENIZER)
    bos, eos = (1, 2) if keys.text("model", "") == "llama" else (None, None)  # SentencePiece's defaults
    # Real files have a padding token beyond the vocabulary, which does no harm once it is dropped.
    others = {
        "bos_token_id": keys.integer("bos_token_id", bos, least=-1),
        "pad_token_id": keys.integer("padding_token_id", None, least=-1),
    }
    return {
        **{name: id if id is not None and 0 <= id < vocabulary else None for name, id in others.items()},
        "eos_token_id": _stop_id(keys, "eos_token_id", vocabulary, eos),
    }


def generation_config_of(fields: Mapping[str, Any], title: str, config: Any) -> Any:
    stops = _stop_ids(Metadata(fields, title, _TOKENIZER), config)
    return GenerationConfig(
        bos_token_id=config.bos_token_id,
        pad_token_id=config.pad_token_id,
        eos_token_id=stops[0] if len(stops) == 1 else stops or None,
        **_sampling(Metadata(fields, title, "general.sampling.")),
    )


def _stop_id(keys: Metadata, key: str, vocabulary: int, default: int | None = None) -> int | None:
    id: int | None = keys.integer(key, default, least=-1)
    if id is None or id in _NO_TOKEN:
        return None
    if id >= vocabulary:
        raise keys.damaged(key, f"the model has {vocabulary:,} tokens")
    return id


def _stop_ids(keys: Metadata, config: Any) -> list[int]:
    """Returns the stop tokens. The end of the text is first, since `generate` may pad with the first."""
    tokens, types = keys.array("tokens", str)[: config.vocab_size], keys.array("token_type", int)
    known = {text: id for id, text in enumerate(tokens) if text in _STOP_TEXTS}
    if any(pair <= known.keys() for pair in _TURN_ENDS):
        known.pop("<|end|>", None)
    # In Qwen's and Gemma's vocabularies </s> is an HTML tag, at which the original models do not stop.
    if known.get("</s>", len(types)) < len(types) and types[known["</s>"]] != CONTROL:
        del known["</s>"]
    named = [_stop_id(keys, f"{name}_token_id", config.vocab_size) for name in _STOP_KEYS]
    return [id for id in dict.fromkeys([config.eos_token_id, *named, *known.values()]) if id is not None]


def _sampling(keys: Metadata) -> dict[str, Any]:
    keys.require("mirostat", 0)
    keys.require("xtc_probability", 0.0)
    temperature, top_k = keys.number("temp", None, least=-math.inf), keys.integer("top_k", None, least=-1)
    given = {
        "temperature": temperature,
        "top_k": top_k and max(top_k, 0),  # 0 keeps every token
        "top_p": keys.number("top_p", None, most=1),
        "min_p": keys.number("min_p", None, most=1),
    }
    settings = {name: value for name, value in given.items() if value is not None}
    is_greedy = not settings or (temperature is not None and temperature <= 0)
    settings = {} if is_greedy else {"do_sample": True, **settings}
    penalty = keys.positive("penalty_repeat", None)
    if keys.integer("penalty_last_n", -1, least=-1) and penalty:
        settings["repetition_penalty"] = penalty
    return settings
