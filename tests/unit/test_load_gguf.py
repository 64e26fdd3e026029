"""`lt_tuner.load` on GGUF files of random blocks, beside transformers' dequantised load of them."""

import copy
import shutil

import pytest
import torch

import lt_tuner
from lt_tuner import InputError, LtTunerWarning, NoGpuError, UnsupportedError, load
from lt_tuner.checkpoints import source
from lt_tuner.formats.table import FORMATS
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.formats import SPEC_OF_SCALE_MODE
from lt_tuner.workloads import Workload
from tests.checkpoint_data import IDS, Kind, assert_near, by_transformers, mixed, same_bits, write_gguf
from tests.format_data import GGML

CLOSE = 2e-3  # Q4_K's scales are rounded to fp16


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.gguf"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_the_logits_are_those_of_transformers_and_no_matrix_is_widened(path, family, tied, recwarn):
    model = load(
        write_gguf(path, family, kind_of=_gpt2s if family == "gpt2" else mixed, tie_word_embeddings=tied),
        "cpu",
    )
    reference = by_transformers(path)
    assert type(model) is type(reference)
    assert_near(model(IDS).logits, reference(IDS).logits, CLOSE)
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert all(each.dim() == 1 for each in model.parameters())
    assert (model.get_input_embeddings().table is model.lm_head) == tied
    assert not [each for each in recwarn if each.category is LtTunerWarning]
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(IDS, **settings), reference.generate(IDS, **settings))


@pytest.mark.parametrize("kind", [*(FORMATS[name].spec.title for name in GGML), "Q4_0"])
def test_every_ggml_format_stays_quantised_and_is_saved_so(path, tmp_path, kind, recwarn):
    format = SPEC_OF_SCALE_MODE[kind.lower()].name
    model = load(write_gguf(path, kind_of=lambda *_: Kind[kind], num_hidden_layers=1), "cpu")
    assert {each.format for each in model.modules() if isinstance(each, lt_tuner.QuantizedLinear)} == {format}
    assert all(each.dim() == 1 for each in model.parameters())
    assert not [each for each in recwarn if each.category is LtTunerWarning]
    assert_near(logits := model(IDS).logits, by_transformers(path)(IDS).logits, CLOSE)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved", "cpu")(IDS).logits, logits)
    entries = Workload(model=path, tokens=5).entries(ProblemOptions())
    assert {(each.problem.op, each.problem.scale_mode) for each in entries} == {
        (f"{format}_linear", kind.lower())
    }


def _gpt2s(name, layers):
    return Kind.Q6_K if "attn_qkv" in name else Kind.Q4_K


def test_gemmas_scaled_embedding_stays_in_its_blocks(path, tmp_path):
    model = load(write_gguf(path, "gemma2", head_dim=256, sliding_window=4096), "cpu")
    assert type(model.lm_head) is lt_tuner.Q6KLinear
    assert model.model.embed_tokens.table is model.lm_head
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved", "cpu")(IDS).logits, model(IDS).logits)
    reference = by_transformers(path)
    reference.set_attn_implementation("eager")
    assert_near(model(IDS).logits, reference(IDS).logits, CLOSE)


def test_other_types_are_widened_and_their_cost_is_said(path):
    kinds = dict.fromkeys(("attn_q", "attn_k", "token_embd"), Kind.IQ3_S)
    write_gguf(path, kind_of=lambda name, layers: kinds.get(name.split(".")[-2], Kind.Q4_K))
    with pytest.warns(LtTunerWarning, match=r"5 IQ3_S .* 0\.9 MB .* 0\.1 MB") as caught:
        model = load(path, "cpu")
    assert __file__ in [each.filename for each in caught]
    assert_near(model(IDS).logits, by_transformers(path)(IDS).logits, CLOSE)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_model_is_an_ordinary_one_whose_blocks_never_change(path, tmp_path):
    model = load(write_gguf(path), "cpu", torch.bfloat16)
    state, logits = model.state_dict(), model(IDS).logits
    assert logits.dtype == model.dtype == torch.bfloat16
    other = copy.deepcopy(model).half().float().to(torch.bfloat16)
    blocks = [key for key, each in state.items() if each.dtype == torch.uint8]
    assert same_bits(*({key: each[key] for key in blocks} for each in (state, other.state_dict())))
    assert other.lm_head is other.model.embed_tokens.table
    other.load_state_dict({key: torch.zeros_like(each) for key, each in state.items()})
    other.load_state_dict(state)
    assert same_bits(other.state_dict(), state)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved", "cpu")(IDS).logits, logits)
    for id in (-1, 101):
        with pytest.raises(IndexError):
            model(torch.tensor([[id]]))


def test_a_file_in_parts_is_found_from_any_of_them_or_their_folder(path, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    expected = load(write_gguf(path, tie_word_embeddings=False), "cpu")(IDS).logits
    write_gguf(folder / "m.gguf", tie_word_embeddings=False, options={"split_max_tensors": 8})
    first, second, third = sorted(folder.iterdir())
    for given in (first, third, folder):
        assert torch.equal(load(given, "cpu")(IDS).logits, expected)
    shutil.copy(first, path)
    with pytest.raises(InputError, match="part of a model of 21 tensors"):
        load(path, "cpu")
    shutil.copy(second, third)
    with pytest.raises(InputError, match=r"several parts of .* have 'blk\.0\."):
        load(first, "cpu")
    second.unlink()
    with pytest.raises(InputError, match=second.name):
        load(first, "cpu")


def test_a_file_that_is_cut_short_foreign_or_missing_is_named(path):
    whole = write_gguf(path).read_bytes()
    for content in (b"", b"version https://git-lfs", whole[:900], whole[: len(whole) // 2], whole[:-100]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{path.name} is cut short"):
            load(path, "cpu")
    path.write_bytes(whole.replace(b"llama", b"alpac"))
    with pytest.raises(UnsupportedError, match="alpac"):
        load(path, "cpu")
    with pytest.raises(InputError, match=r"no file .*absent\.gguf"):
        load(path.with_name("absent.gguf"), "cpu")


def test_among_several_files_the_user_chooses_in_a_folder_or_on_the_hub(path, tmp_path, monkeypatch):
    shutil.copy(write_gguf(path), tmp_path / "b.gguf")
    fetch = source.cached_file
    monkeypatch.setattr(source, "list_repo_files", lambda name, revision: ["README.md", path.name, "b.gguf"])
    monkeypatch.setattr(
        source, "cached_file", lambda name, file, **others: fetch(str(tmp_path), file, **others)
    )
    for name in (tmp_path, "someone/model"):
        with pytest.raises(InputError, match=r"gguf_file= from \['a model\.gguf', 'b\.gguf'\]"):
            load(name, "cpu")
        assert load(name, "cpu", gguf_file="b.gguf").name_or_path == str(name)


def test_too_little_memory_is_a_clear_error(path, monkeypatch):
    def full(*arguments, **keywords):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(lt_tuner.QuantizedWeight, "from_stored", full)
    with pytest.raises(UnsupportedError, match=r"too little free memory .* 0\.000\d+ GB"):
        load(write_gguf(path), "cpu")


def test_bad_arguments_are_named(path, tmp_path):
    (plain := tmp_path / "plain").mkdir()
    (plain / "config.json").write_text('{"model_type": "llama"}')
    for arguments, error, message in [
        ((None,), InputError, "a path or a name"),
        ((path, "gpu"), InputError, "'gpu' is no device"),
        ((path, "cuda:99"), NoGpuError, "device='cpu'"),
        ((path, "cpu", torch.int8), InputError, "dtype must be"),
        ((plain, "cpu"), InputError, r"no GGUF file"),
        ((tmp_path / "no" / "such", "cpu"), InputError, "no file, folder or Hub repository"),
    ]:
        with pytest.raises(error, match=message):
            load(*arguments)
