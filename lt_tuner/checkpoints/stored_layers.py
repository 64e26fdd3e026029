"""Makes a quantised layer from its stored tensors, whose names, types and shapes tell its format."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch

from lt_tuner.checkpoints import values
from lt_tuner.checkpoints.safetensors_files import Unread, read
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.q6k import format as q6k
from lt_tuner.nn.base import QuantizedLinear
from lt_tuner.nn.fp8_experts import FP8Experts
from lt_tuner.nn.linear import FP8Linear, KQuantLinear, NVFP4Linear, Q4KLinear, Q6KLinear
from lt_tuner.nn.packed import PackedModule

_FLOATS = ("F64", "F32", "F16", "BF16")
_DIVIDES = "weight_global_scale"
_K_QUANTS: dict[int, type[QuantizedLinear]] = {q4k.BLOCK_BYTES: Q4KLinear, q6k.BLOCK_BYTES: Q6KLinear}
_MX_BLOCK = 32


def is_quantised(tensor: Unread) -> bool:
    """Or else a sign that its owner is."""
    member = tensor.key.rpartition(".")[2]
    is_weight = member == "weight" and tensor.dtype not in _FLOATS
    is_companion = member.startswith(("weight_packed", "weight_scale", "qweight", _DIVIDES))
    return is_weight or is_companion or tensor.dtype.startswith("F8")


def format_of(
    members: Mapping[str, Unread], k: int, method: str, title: str
) -> tuple[type[QuantizedLinear], tuple[str, ...]]:
    """The layer's class, and the checkpoint's names for its arguments. `k` is its number of inputs."""
    weight = members.get("weight_packed") or members.get("qweight") or members.get("weight")
    if weight and (other := _other_format(weight, members, k)):
        raise UnsupportedError(f"{weight.key!r} of {title} is {other}, a format that lt-tuner lacks")
    if "weight_packed" in members or _DIVIDES in members:
        return NVFP4Linear, ("weight_packed", "weight_scale", _DIVIDES)
    if "weight_scale_2" in members:
        return NVFP4Linear, NVFP4Linear.stored
    if weight and weight.dtype == "U8":
        sizes = (size for size in _K_QUANTS if weight.shape[1:] == [k // q4k.BLOCK * size])
        kind = _K_QUANTS.get(next(sizes, 0), NVFP4Linear)
        return kind, kind.stored
    # "fp8" is transformers' method, and also vLLM's name for a single `weight_scale`.
    is_single = "weight_scale" in members and prod(members["weight_scale"].shape) == 1
    return FP8Linear, ("weight", "weight_scale_inv" if method == "fp8" and not is_single else "weight_scale")


def _other_format(weight: Unread, members: Mapping[str, Unread], k: int) -> str:
    if weight.key.endswith("qweight"):
        return "packed as by AWQ or GPTQ"
    if weight.dtype not in ("F8_E4M3", "U8", *_FLOATS):
        return f"of type {weight.dtype}"
    scale = members.get("weight_scale") or members.get("weight_scale_inv")
    if scale and scale.dtype in ("U8", "F8_E8M0") and scale.shape == [*weight.shape[:1], k / _MX_BLOCK]:
        return "MXFP4" if weight.dtype == "U8" else "MXFP8" * (k > _MX_BLOCK)
    return ""


def read_layer(kind: Any, members: Sequence[Unread], device: torch.device) -> PackedModule:
    """`members` are the arguments of `kind`."""
    keys, tensors = [each.key for each in members], list(read(members, device))
    if kind is FP8Linear:
        return checked_fp8(keys, fp8_linear(*tensors))
    if keys[-1].endswith(_DIVIDES):
        values.check_divisor((keys[-1], tensors[-1].float()))
        tensors[-1] = tensors[-1].float().reciprocal()
    layer: PackedModule = kind(*tensors)
    if isinstance(layer, NVFP4Linear):
        values.check_nvfp4(*zip(keys, (layer.codes, layer.scales, layer.alpha), strict=True))
    elif isinstance(layer, KQuantLinear):
        values.check_k_quant((keys[0], tensors[0]), layer._kind._format.BLOCK_BYTES)
    elif isinstance(layer, FP8Experts):
        stacks = (keys[:2], layer.codes, layer.scales), (keys[2:], layer.down_codes, layer.down_scales)
        for names, codes, scales in stacks:
            if not values.are_plainly_sound(codes, scales):
                for matrix in map(FP8Linear, codes, scales):
                    checked_fp8(names, matrix)
    return layer


def fp8_linear(weight: torch.Tensor, scale: torch.Tensor) -> FP8Linear:
    """ModelOpt stores the scales of blocks with four dimensions."""
    return FP8Linear(weight, scale.squeeze((1, 3)) if scale.dim() == 4 else scale)


def checked_fp8(keys: Sequence[str], layer: FP8Linear) -> FP8Linear:
    values.check_fp8((keys[0], layer.codes), (keys[1], layer.scales), layer._mode)
    return layer
