"""A GGUF file that is damaged, or needs what lt-tuner lacks, is refused by its key's or tensor's name."""

import math
import re
import struct

import gguf
import numpy
import pytest
import torch

from lt_tuner import InputError, UnsupportedError, load
from lt_tuner.checkpoints.gguf.file import read_header
from tests.checkpoint_data import IDS, Kind, write_gguf

pytestmark = pytest.mark.filterwarnings("ignore:.*are widened")
UP = "blk.0.ffn_up.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "general.type", "adapter"),
        ("llama", ".a_later_key", 1),
        ("llama", ".attention.scale", 0.5),
        ("llama", ".attention.causal", False),
        ("llama", ".attention.clamp_kqv", 8.0),
        ("llama", ".attention.sliding_window", 4),
        ("llama", ".attention.value_length", 32),
        ("llama", ".attention.head_count_kv", [2, 1]),
        ("llama", ".rope.dimension_count", 32),
        ("llama", ".rope.scaling.type", "dynamic"),
        ("llama", ".rope.scaling.yarn_log_multiplier", 0.1),
        ("llama", "general.sampling.mirostat", 2),
        ("qwen2", ".final_logit_softcapping", 30.0),
        ("gemma2", ".rope.freq_base_swa", 50.0),
        ("gemma3_text", ".attn_logit_softcapping", 50.0),
        ("granite", ".rope.scaling.finetuned", False),
        ("olmo2", ".attention.sliding_window", 4),
        ("gpt2", ".rope.freq_base", 1e4),
    ],
)
def test_a_key_that_is_not_applied_is_unsupported(path, family, key, value):
    with pytest.raises(UnsupportedError, match=re.escape(f"{key}'")):
        load(write_gguf(path, family, options={"keys": {key: value}}), "cpu")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((".block_count", each) for each in (2**31, 3, 0, -1, 2.0, "2", True, [2], None)),
        (".embedding_length", 2**31),
        (".feed_forward_length", 2**31),
        (".context_length", None),
        (".attention.head_count", 2**31),
        (".attention.head_count", ["4", "4"]),
        (".attention.head_count_kv", 3),
        (".attention.key_length", 2**31),
        (".attention.layer_norm_rms_epsilon", math.nan),
        (".attention.layer_norm_rms_epsilon", None),
        (".attention.causal", "yes"),
        (".rope.dimension_count", 2**31),
        (".rope.freq_base", 0.0),
        (".rope.freq_base", math.inf),
        (".rope.scaling.factor", -2.0),
        (".rope.scaling.type", 1),
        ("general.alignment", 0),
        ("general.sampling.temp", "hot"),
        ("general.sampling.top_p", 1.5),
        ("split.tensors.count", "many"),
        ("tokenizer.ggml.eos_token_id", 101),
        ("tokenizer.ggml.eot_token_id", "two"),
        ("tokenizer.ggml.tokens", [1, 2]),
    ],
)
def test_a_key_that_is_missing_mistyped_or_absurd_is_named(path, key, value):
    with pytest.raises(InputError, match=re.escape(f"{key}'")):
        load(write_gguf(path, options={"keys": {key: value}}), "cpu")


def without(name):
    return lambda tensors: [each for each in tensors if each[0] != name]


def replaced(name, shape, kind=None, value=0):
    values = numpy.full(shape, value, numpy.uint8 if kind else numpy.float32)
    return lambda tensors: [*without(name)(tensors), (name, values, kind)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (without("blk.1.ffn_up.weight"), InputError, r"lacks 'model\.layers\.1\.mlp\.up_proj\.weight'"),
        (without("output_norm.weight"), InputError, r"lacks 'model\.norm\.weight'.* 'output_norm\.weight'"),
        (without("token_embd.weight"), InputError, r"lacks 'token_embd\.weight'"),
        (replaced(UP, (512, 292), Kind.Q8_K), UnsupportedError, r"blk\.0\.ffn_up.* is Q8_K"),
        (replaced(UP, (500, 144), Kind.Q4_K), InputError, r"up_proj .* \(500, 256\)"),
        (replaced("blk.0.attn_q.weight", (255, 144), Kind.Q4_K), InputError, r"attn_q.* \(255, 256\)"),
        (replaced("output_norm.weight", (255,)), InputError, r"another shape to 'model\.norm\.weight'"),
        (replaced("token_embd.weight", (256,)), InputError, r"token_embd.* no matrix"),
        (replaced("output_norm.weight", (256,), value=math.nan), InputError, r"output_norm.* not finite"),
        (replaced(UP, (512, 256), value=-math.inf), InputError, r"ffn_up.* not finite"),
        (replaced(UP, (512, 256), value=1e6), UnsupportedError, r"ffn_up.* overflows torch\.float16"),
        (replaced("rope_freqs.weight", (32,)), InputError, r"rope_freqs.* above 0"),
        (replaced("rope_freqs.weight", (31,), value=1), InputError, r"rope_freqs.* must be 32"),
        (replaced("rope_factors_long.weight", (32,), value=1), InputError, "lacks 'rope_factors_short"),
        (replaced("blk.0.attn_q.bias", (256,)), UnsupportedError, r"no place for 'blk\.0\.attn_q\.bias'"),
        (replaced("blk.2.attn_norm.weight", (256,)), UnsupportedError, r"no place for 'blk\.2\.attn_norm"),
        (replaced("stray", (4,)), UnsupportedError, "no place for 'stray'"),
        (
            replaced("blk.0.ffn_up_exps.weight", (2, 4, 144), Kind.Q4_K),
            UnsupportedError,
            r"no place for 'blk\.0\.ffn_up_exps",
        ),
    ],
)
def test_tensors_that_do_not_make_the_model_are_named(path, change, error, message):
    with pytest.raises(error, match=message):
        load(write_gguf(path, change=change), "cpu", torch.float16)


@pytest.mark.parametrize(
    ("kind", "at", "blocks", "value"),
    [
        (Kind.Q4_K, 0, -1, math.nan),
        (Kind.Q4_K, 2, -1, math.inf),
        (Kind.Q6_K, 208, -1, math.inf),
        (Kind.Q5_K, 2, -1, math.nan),
        (Kind.Q8_0, 0, -1, math.inf),
        (Kind.Q4_K, 0, slice(None), 0),
        (Kind.Q6_K, 208, slice(None), 0),
        (Kind.Q8_0, 0, slice(None), 0),
    ],
)
def test_a_scale_that_is_not_finite_or_a_matrix_of_zero_scales_is_named(path, kind, at, blocks, value):
    def spoil(tensors):
        stored = next(each for name, each, _ in tensors if name == UP)
        size = gguf.GGML_QUANT_SIZES[kind][1]
        stored.reshape(-1, size)[blocks, at : at + 2] = numpy.float16([value]).view(numpy.uint8)
        return tensors

    with pytest.raises(InputError, match=f"'{UP}'"):
        load(write_gguf(path, kind_of=lambda *_: kind, change=spoil), "cpu")


def test_a_matrix_that_really_is_zero_loads(path):
    model = load(write_gguf(path, change=replaced(UP, (512, 144), Kind.Q4_K)), "cpu")
    assert not model.model.layers[0].mlp.up_proj.dequantize().any()
    assert model(IDS).logits.isfinite().all()


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def header(keys=(), tensors=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])


def key(layout, *values):
    return string("k") + struct.pack(f"<{layout}", *values)


def tensor(name="t", shape=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header([key("IIQ", 9, 5, 2**60)]), "key 'k' .* claims 1,152,"),
        (header([key("IIQ", 9, 8, 2**25)]), "key 'k' .* claims 33,554,432 values"),
        (header([key("IQ", 8, 2**60)]), "ends before the key 'k'"),
        (header([key("IQ", 8, 2**28)]), "key 'k' ends beyond .* 256 MiB"),
        (header([key("I", 77)]), "key 'k' has the type 77"),
        (header([key("II", 4, 1)] * 2), "key 'k' is there twice"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "keys, and the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, and the limit"),
        (header(tensors=[string("t") + struct.pack("<I", 2**31)]), "tensor 't' has 2147483648 dimensions"),
        (header(tensors=[tensor(shape=(2**40, 2**40))]), "ends before the tensor 't'"),
        (header(tensors=[tensor(offset=2**63)]), "ends before the tensor 't'"),
        (header(tensors=[tensor(offset=4)]), "tensor 't' does not start at a multiple of 32"),
        (header(tensors=[tensor(shape=(100,), kind=12)]), "no Q4_K tensor can be"),
        (header(tensors=[tensor(), tensor()]), "tensor 't' is there twice"),
        (header(tensors=[tensor(), tensor("u")]), "'t' and 'u' overlap"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_header_is_refused_without_being_followed(path, content, message):
    with path.open("wb") as file:
        file.write(content)
        file.truncate(2**29)  # sparse, so that the file's own end is not what stops the reader
    with pytest.raises(InputError, match=message):
        read_header(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header(version=4), "version 4 of GGUF"),
        (header([key("IIQ", 9, 9, 1)]), "nested arrays"),
        (header([string("general.architecture") + b"\10\0\0\0" + string("mamba")]), "is 'mamba'"),
        (
            header([string("general.architecture") + b"\10\0\0\0" + string("llama")], [tensor(kind=900)]),
            "'t' .* is GGML's type 900",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_format_that_is_lacking_is_not_called_damage(path, content, message):
    path.write_bytes(content + bytes(64))
    with pytest.raises(UnsupportedError, match=message):
        load(path, "cpu")
