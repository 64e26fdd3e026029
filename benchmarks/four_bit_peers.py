"""Other people's kernels for 4-bit weights. Each quantises the weights in its own way."""

from collections.abc import Callable

import torch

# Multiplies x by one copy of the weights.
Layer = Callable[[torch.Tensor], torch.Tensor]

_GROUP = 32
_HUMMING_FORMATS: dict[str, dict[str, object]] = {
    "q4_k": {"dtype": "uint4", "group_size": _GROUP, "has_zero_point": True, "is_fp_zero_point": True},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def humming(weights: torch.Tensor, scale_mode: str) -> Layer:
    """From the humming-kernels package, with the same arithmetic as our format. x has the weights' type."""
    from humming.layer import HummingLayer

    layer = HummingLayer(*weights.shape, dict(_HUMMING_FORMATS[scale_mode]), torch_dtype=weights.dtype).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    return layer


def tinygemm(weights: torch.Tensor) -> Layer:
    """torch's own. x is bf16."""
    groups = weights.float().unflatten(1, (-1, _GROUP))
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    scales = (highest - lowest) / 15
    codes = ((groups - lowest) / scales).round().byte().flatten(1)
    packed = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    factors = torch.cat([scales, lowest + 8 * scales], -1).transpose(0, 1).contiguous().bfloat16()
    return lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, factors)
