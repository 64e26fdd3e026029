"""Quantised layers and checkpoints, each with weights that owe nothing to the package's own decoders."""

import copy
import json

import gguf
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import lt_tuner
from benchmarks import gguf_files
from lt_tuner.formats.table import FORMATS
from tests.format_data import LAYOUTS, by_name, decoded_by_owner, random_stored
from tests.four_bit_data import nvfp4_matrix
from tests.fp8_data import dequantised
from tests.models import wide_model

Kind = gguf.GGMLQuantizationType
FP8_MODES = FORMATS["fp8"].spec.scale_modes
LAYERS = [*LAYOUTS, "nvfp4", *FP8_MODES]
QUANTIZERS = [name for name, each in FORMATS.items() if each.has_quantizer]
IDS = torch.tensor([[5, 100, 0, 17, 42, 8]])


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert (result.double() - expected.to(result.device)).norm() < tolerance * expected.double().norm()


def stored(kind, n, k):
    """The format of one of `LAYERS`, its standard tensors by name, and its weights in float64."""
    if kind in FP8_MODES:
        shape = {"tensor": (), "row": (n, 1), "128x128": (-(-n // 128), -(-k // 128))}[kind]
        codes, scales = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn), (1 + torch.rand(shape)) / 4000
        return "fp8", {"weight": codes, "weight_scale": scales}, dequantised(codes, scales)
    # For NVFP4, any codes and scales, and not only those that the quantiser gives.
    tensors = (
        (*nvfp4_matrix(n, k), (1 + torch.rand(())) / 300) if kind == "nvfp4" else random_stored(kind, n, k)
    )
    return kind, by_name(kind, tensors), decoded_by_owner(kind, tensors)


def layer_of(kind, n=200, k=512, bias=True):
    """A layer, its `state_dict`, and the same layer as a plain one in float64."""
    format, tensors, values = stored(kind, n, k)
    plain = torch.nn.Linear(k, n, bias, dtype=torch.float64).requires_grad_(False)
    plain.weight.copy_(values)
    if bias:
        tensors["bias"] = plain.bias.bfloat16().half().float()  # exact in both, even where tiny
        plain.bias.copy_(tensors["bias"])
    named = getattr(lt_tuner, f"{format.upper()}Linear", None)
    own, dtype = copy.deepcopy(tensors), torch.float32
    layer = (
        named(**own, dtype=dtype)
        if named
        else lt_tuner.QuantizedLinear.from_state_dict(format, own, dtype=dtype)
    )
    return layer, tensors, plain


def same_bits(first, second):
    """Whether two `state_dict`s are the same, bit for bit."""

    def bits(state):
        return {
            key: (each.dtype, each.shape, each.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
            for key, each in state.items()
        }

    return bits(first) == bits(second)


def _as_transformers(tensors):
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}


def _as_compressed_tensors(tensors):
    return {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": 1 / tensors["weight_scale_2"].view(1),
        "input_global_scale": torch.ones(1),
    }


def _as_modelopt(tensors):
    scale = tensors["weight_scale"]
    is_blockwise = "weight_scale_2" not in tensors and scale.dim() == 2
    return {
        **tensors,
        "weight_scale": scale[:, None, :, None] if is_blockwise else scale,
        "input_scale": torch.ones(()),
    }


def _compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


# The settings, which ModelOpt keeps in a file of its own; a format; and how a layer's tensors are named.
MAKERS = {
    "transformers": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "128x128", _as_transformers),
    "compressed-tensors FP8": (_compressed(num_bits=8, strategy="channel"), "row", dict),
    "compressed-tensors NVFP4": (_compressed(num_bits=4, group_size=16), "nvfp4", _as_compressed_tensors),
    "ModelOpt FP8": (None, "tensor", _as_modelopt),
    "ModelOpt FP8 blocks": (None, "128x128", _as_modelopt),
    "ModelOpt NVFP4": (None, "nvfp4", _as_modelopt),
}


def write_safetensors(folder, maker, family="qwen2", change=None, shards=1, **settings):
    """Returns the same model with its weights decoded. `change` may edit the tensors first."""
    own, kind, named = MAKERS[maker]
    model = wide_model(family)
    tensors = {key: each.add_(torch.rand_like(each) / 9).bfloat16() for key, each in model.named_parameters()}
    model.load_state_dict(tensors, strict=False)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            _, quantised, values = stored(kind, *layer.weight.shape)
            layer.weight.copy_(values)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in named(quantised).items()}
    if change:
        change(tensors)
    folder.mkdir(exist_ok=True)
    files = {key: f"model{f'-{at % shards}' * (shards > 1)}.safetensors" for at, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: each for key, each in tensors.items() if files[key] == file}, folder / file)
    documents = {"config.json": {**model.config.to_dict(), "dtype": "bfloat16"}}
    if shards > 1:
        documents["model.safetensors.index.json"] = {"weight_map": files}
    if own:
        documents["config.json"]["quantization_config"] = {**own, **settings}
    else:
        algorithm = "FP8_PB_WO" if kind == "128x128" else maker.split()[1]
        documents["hf_quant_config.json"] = {"quantization": {"quant_algo": algorithm}}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return model


def mixed(name, layers):
    """Both kept types among q, k and v, in the embedding and in the head."""
    return (
        Kind.Q6_K
        if any(word in name for word in ("attn_v", "attn_k", "0.ffn_down", "token_embd"))
        else Kind.Q4_K
    )


def write_gguf(path, family="llama", kind_of=mixed, change=list, options=None, **changes):
    """A file of random blocks. `change` may edit its list of tensors."""
    config = wide_model(family, **changes).config
    gguf_files.write(path, config, change(list(gguf_files.random_tensors(config, kind_of))), **options or {})
    return path


def by_transformers(path):
    return AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    ).requires_grad_(False)
