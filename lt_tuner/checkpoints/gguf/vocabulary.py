"""Builds the tokeniser of a GGUF file.

transformers 5.17's own reader takes BOS for EOS, and splits Llama 3's text as GPT-2's.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from lt_tuner.checkpoints.gguf.generation import CONTROL, UNKNOWN, USER_DEFINED, special_tokens
from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.errors import InputError

_SPACE = "\u2581"  # as SentencePiece writes it
_ENDINGS, _LEAD = "'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = "llama3", "llama-v3", "llama-bpe"
_QWEN2 = "qwen2", "deepseek-r1-qwen"
# For each value of `tokenizer.ggml.pre`, the patterns that cut text into words, in turn.
_SPLITS = {
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(
        (*_LLAMA3, "dbrx", "smaug-bpe"), (rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}",)
    ),
    **dict.fromkeys(_QWEN2, (rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}",)),
    "tekken": (rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}",),
    "gpt-4o": (rf"{_CASED_WORDS}(?i:{_ENDINGS})?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}",),
}
# These start with BOS, and take a word that is in the vocabulary whole.
_LIKE_LLAMA3 = (*_LLAMA3, "tekken")


def tokenizer_in(fields: Mapping[str, Any], title: str) -> Any:
    keys = Metadata(fields, title, "tokenizer.ggml.")
    if not (tokens := keys.array("tokens", str)):
        raise InputError(f"{title} has no tokeniser")
    if (kind := keys.text("model")) not in ("llama", "gpt2"):
        raise keys.unsupported("model", "lt-tuner reads llama and gpt2, so use the original's tokeniser")
    vocabulary, is_pieces = {text: id for id, text in enumerate(tokens)}, kind == "llama"
    inner = _sentencepiece(keys, vocabulary) if is_pieces else _byte_level(keys, vocabulary)
    is_phi3 = is_pieces and fields.get("general.architecture") == "phi3"
    inner.add_tokens(
        [
            AddedToken(
                text,
                normalized=False,
                special=type != USER_DEFINED,
                rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, type in zip(tokens, keys.array("token_type", int), strict=False)
            if type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    ids = special_tokens(fields, title, len(tokens))
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=inner,
        chat_template=Metadata(fields, title, "tokenizer.").text("chat_template", None),
        **{name.removesuffix("_id"): tokens[id] for name, id in ids.items() if id is not None},
    )
    starts_with_bos = is_pieces or keys.text("pre") in _LIKE_LLAMA3
    tokenizer.add_bos_token = bool(tokenizer.bos_token) and _switch(keys, "add_bos_token", starts_with_bos)
    tokenizer.add_eos_token = bool(tokenizer.eos_token) and _switch(keys, "add_eos_token", False)
    return tokenizer


def _sentencepiece(keys: Metadata, vocabulary: dict[str, int]) -> Tokenizer:
    if len(scores := keys.array("scores", float)) <= max(vocabulary.values()):
        raise InputError(f"{keys.title} lacks a score for each token")
    merges = generate_merges(vocabulary, {text: scores[id] for text, id in vocabulary.items()})
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    has_prefix = _switch(keys, "add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return tokenizer


def _byte_level(keys: Metadata, vocabulary: dict[str, int]) -> Tokenizer:
    if (pre := keys.text("pre")) not in _SPLITS:
        raise keys.unsupported(
            "pre", "lt-tuner does not know how that cuts text, so use the original's tokeniser"
        )
    merges = [tuple(each.split(" ")) for each in keys.array("merges", str)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre in _LIKE_LLAMA3))
    if pre in _QWEN2:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in _SPLITS[pre]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _switch(keys: Metadata, key: str, default: bool) -> bool:
    return bool(keys.get(key, default, "true or false", lambda value: type(value) is bool))
