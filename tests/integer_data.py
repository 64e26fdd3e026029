"""Checkpoints of packed integers, as AWQ, GPTQ, AutoRound and compressed-tensors lay them out."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import Conv1D

from tests.models import wide_model


def words(codes, bits, order=None):
    """Packs each row, the lowest bits first."""
    count = 32 // bits
    fields = F.pad(codes.long(), (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def packed(packing, codes, scales, zeros, g_idx, bits):
    """A layer's tensors, from (N, K) codes, and (N, groups) scales and zeros."""
    if packing == "compressed-tensors":
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(codes.shape)
        if (zeros != 2 ** (bits - 1)).any():
            tensors["weight_zero_point"] = words(zeros.T, bits).T
        return tensors | ({"weight_g_idx": g_idx} if (g_idx.diff() < 0).any() else {})
    if packing == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
    # GPTQModel's subtraction borrows from the next zero.
    qzeros = words(zeros.T, bits) - words(torch.ones_like(zeros.T), bits) * (packing != "gptq_v2")
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}


def random_layer(
    packing, n, k, bits=4, group_size=128, sym=True, desc_act=False, dtype=torch.float16, size=0.02
):
    """A layer's tensors, and its weights in float64."""
    g_idx = torch.arange(k, dtype=torch.int32) // (k if group_size == -1 else group_size)
    shape, top = (n, int(g_idx[-1]) + 1), 2**bits
    codes, scales = torch.randint(top, (n, k)), ((1 + torch.rand(shape)) * 2 * size / top).to(dtype)
    zeros = torch.full(shape, top // 2) if sym else torch.randint(int(packing == "gptq"), top, shape)
    g_idx = g_idx[torch.randperm(k)] if desc_act else g_idx
    values = (codes - zeros[:, g_idx]) * scales.double()[:, g_idx]
    return packed(packing, codes, scales, zeros, g_idx, bits), values


def settings_of(packing, bits=4, group_size=128, sym=True, desc_act=False, **_):
    if packing == "compressed-tensors":
        weights = {
            "num_bits": bits,
            "type": "int",
            "symmetric": sym,
            "actorder": "group" if desc_act else None,
        }
        weights |= (
            {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
        )
        groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
        return {
            "quant_method": packing,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ["lm_head"],
        }
    shared = {"bits": bits, "group_size": group_size}
    if packing == "awq":
        return {"quant_method": "awq", **shared, "zero_point": True, "version": "GEMM"}
    meta = {"meta": {"quantizer": ["gptqmodel:2.2.0"]}} if packing == "gptqmodel" else {}
    format = "gptq_v2" if packing == "gptq_v2" else "gptq"
    return {
        "quant_method": "gptq",
        **shared,
        "sym": sym,
        "desc_act": desc_act,
        "checkpoint_format": format,
        **meta,
    }


def write_integers(
    folder, packing, scheme=None, *, layers=None, settings=None, change=None, family="qwen2", **sizes
):
    """Returns the same model with its weights decoded.

    `layers` maps the end of a name to its own scheme, or to None for a plain layer.
    """
    model, scheme, layers = (
        wide_model(family, **{"num_hidden_layers": 1, **sizes}),
        scheme or {},
        layers or {},
    )
    tensors = {key: each.add_(torch.rand_like(each) / 9).half() for key, each in model.named_parameters()}
    model.load_state_dict(tensors, strict=False)
    for name, layer in model.named_modules():
        own = next(
            (each for end, each in layers.items() if name.endswith(end)), None if name == "lm_head" else {}
        )
        if isinstance(layer, torch.nn.Linear | Conv1D) and own is not None:
            matrix = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            quantised, values = random_layer(packing, *matrix.shape, **scheme | own)
            matrix.copy_(values)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in quantised.items()}
            if packing == "gptq":
                tensors.setdefault(f"{name}.bias", torch.zeros(len(matrix), dtype=torch.float16))
    if change:
        change(tensors)
    save_file(tensors, folder / "model.safetensors")
    quantization = settings_of(packing, **scheme) | (settings or {})
    config = {**model.config.to_dict(), "dtype": "float16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return model
