"""Tokenisers and chat templates of each kind of checkpoint, and prompts of text."""

import json
import shutil
import subprocess
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import lt_tuner
from benchmarks import gguf_files
from lt_tuner import InputError, UnsupportedError
from lt_tuner.checkpoints.gguf.vocabulary import _SPLITS
from lt_tuner.checks import bench
from tests.integer_data import write_integers
from tests.models import tiny_model

TEXT = "It's  20245 camelCase, I'M sure:/\n\n  caf\u00e9 \U0001f600 a , b ./\n"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}<think>"
CHAT = [{"role": "user", "content": "sure"}]
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<think>": 4}


@cache
def vocabulary(model):
    """Learnt from the whole text, so that tokens reach across any place where it is not cut."""
    inner = Tokenizer(models.BPE())
    if model == "gpt2":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if model == "gpt2" else []
    text = TEXT if model == "gpt2" else TEXT.replace(" ", "\u2581").replace("\U0001f600", "")
    pieces = [text[start : start + 5] for start in range(len(text))]
    inner.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    learnt = json.loads(inner.to_str())["model"]
    types = ADDED | {f"<0x{byte:02X}>": 6 for byte in range(256) if model == "llama"}
    types |= dict.fromkeys(learnt["vocab"], 1)
    keys = {"model": model, "tokens": list(types), "token_type": list(types.values())}
    keys |= {"merges": [" ".join(each) for each in learnt["merges"]] if model == "gpt2" else None}
    return keys | {"scores": [-float(id) for id in range(len(types))], "bos_token_id": 1, "eos_token_id": 2}


def gguf_with(folder, model, family="llama", template=TEMPLATE, **keys):
    keys = vocabulary(model) | keys
    made = tiny_model(family, vocab_size=len(vocabulary(model)["tokens"]))
    keys = {f"tokenizer.ggml.{key}": each for key, each in keys.items()} | {
        "tokenizer.chat_template": template
    }
    gguf_files.write(path := folder / "model.gguf", made.config, gguf_files.float_tensors(made), keys)
    return path


KINDS = [
    *(("gpt2", {"pre": each}) for each in _SPLITS),
    ("gpt2", {"pre": "llama-bpe", "add_bos_token": False}),
    ("llama", {}),
    ("llama", {"add_space_prefix": False, "add_eos_token": True}),
]


@pytest.mark.parametrize(("model", "keys"), KINDS, ids=str)
def test_a_gguf_files_ids_are_llama_cpps(tmp_path, model, keys):
    tokenizer = lt_tuner.load_tokenizer(path := gguf_with(tmp_path, model, **keys))
    assert tokenizer.decode(tokenizer(TEXT).input_ids, skip_special_tokens=True) == TEXT
    if not shutil.which("llama-tokenize"):
        pytest.skip("needs llama.cpp's llama-tokenize, which conda-forge has")
    text = f"{TEXT}</s>sure<think> It"
    command = ["llama-tokenize", "-m", path, "--ids", "--log-disable", "--stdin"]
    done = subprocess.run(command, input=text, encoding="utf-8", check=True, capture_output=True)
    assert tokenizer(text).input_ids == json.loads(done.stdout)


@pytest.mark.parametrize(("pre", "digits"), [("llama-bpe", ["<s>", "202", "45"]), ("qwen2", [*"20245"])])
def test_a_gguf_file_says_how_text_is_cut_and_whether_it_starts_with_bos(tmp_path, pre, digits):
    tokenizer = lt_tuner.load_tokenizer(gguf_with(tmp_path, "gpt2", pre=pre))
    assert tokenizer("20245").tokens() == digits
    assert tokenizer.decode(tokenizer.apply_chat_template(CHAT).input_ids) == "<s>sure</s><think>"


@pytest.mark.parametrize(
    ("model", "keys", "error", "message"),
    [
        ("gpt2", {"pre": "deepseek-llm"}, UnsupportedError, "ggml.pre.*deepseek-llm"),
        ("gpt2", {}, InputError, "lacks the key 'tokenizer.ggml.pre'"),
        ("gpt2", {"pre": "qwen2", "merges": ["no such"]}, InputError, "tokeniser of .* is damaged"),
        ("llama", {"scores": [0.0]}, InputError, "a score for each token"),
        ("llama", {"tokens": None}, InputError, "has no tokeniser"),
    ],
)
def test_a_tokeniser_is_never_guessed(tmp_path, model, keys, error, message):
    with pytest.raises(error, match=message):
        lt_tuner.load_tokenizer(gguf_with(tmp_path, model, **keys))


@pytest.mark.parametrize("kind", ["gguf", "awq"])
def test_text_and_chats_are_answered_with_the_checkpoints_own_tokeniser(tmp_path, monkeypatch, kind):
    tokenizer = lt_tuner.load_tokenizer(path := gguf_with(tmp_path, "gpt2", pre="qwen2"))
    if kind == "awq":
        tokenizer.save_pretrained(path := tmp_path / "awq")
        write_integers(path, "awq", vocab_size=len(tokenizer))
    model = lt_tuner.load(path, "cpu", torch.float32)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    for prompt, inputs in (("sure", tokenizer("sure", return_tensors="pt")), (CHAT, chat)):
        new = model.generate(inputs.input_ids, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
        expected = tokenizer.decode(new, skip_special_tokens=True)
        assert lt_tuner.generate(model, prompt, max_new_tokens=4) == expected != ""
    monkeypatch.setattr(bench, "timed", lambda *arguments: None)
    report = bench.compare(model, [1], "sure", 4, print)
    assert (report.prompt, report.answer) == (chat.input_ids.shape[1], expected)


def test_a_prompt_that_cannot_be_encoded_says_why(tmp_path):
    model = lt_tuner.load(gguf_with(tmp_path, "gpt2", pre="qwen2", template=None), "cpu")
    for prompt, message in ((CHAT, "no chat template"), ("", "no tokens"), ([1, 2], "a prompt is")):
        with pytest.raises(InputError, match=message):
            lt_tuner.generate(model, prompt)
    with pytest.raises(InputError, match="pass tokenizer="):
        lt_tuner.generate(tiny_model("llama"), "sure")
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(InputError, match="has no tokeniser"):
        lt_tuner.load_tokenizer(tmp_path / "saved")
