"""FP4 values, two a byte. Bit 3 of a nibble is the sign, and the low nibble is the even element."""

import torch

LARGEST = 6.0


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Decodes bytes (..., K/2) to fp32 values (..., K)."""
    raw = packed.view(torch.uint8)
    codes = torch.stack((raw & 15, raw >> 4), dim=-1).flatten(-2).to(torch.int16)
    # With its sign at bit 15 and its magnitude at bits 11..9, a code is the fp16 value times 2^-14.
    return ((codes >> 3 << 15) | ((codes & 7) << 9)).view(torch.float16).float() * 2.0**14


def pack(values: torch.Tensor) -> torch.Tensor:
    """Encodes values (..., K) as bytes (..., K/2): rounded to nearest, ties to even, and saturated."""
    size = values.float().abs().clamp(max=LARGEST)
    # The magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2.
    steps = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    codes = steps.round().to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4
