"""Calls of the 4-bit products on exact data, with results that owe nothing to the decoders under test."""

from dataclasses import dataclass
from functools import partial

import gguf
import torch

from lt_tuner import nvfp4
from lt_tuner.dispatcher import QuantizedWeight
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.formats.table import FORMATS, format_of
from tests.format_data import LAYOUTS, exact_weight
from tests.helpers import integers
from tests.nvfp4_data import decode

LINEARS = [*(FORMATS[name].spec.op for name in LAYOUTS), "nvfp4_linear"]
OPS = [*LINEARS, "nvfp4_matmul", "nvfp4_dual_gemm"]


def q4k_blocks(n, k, d=2.0**-4, dmin=2.0**-3, most_scale=63):
    """Bytes (N, K / 256 * 144), and their weights, element by element as GGML defines them."""
    count = n * k // 256
    scales, mins = torch.randint(0, most_scale + 1, (count, 8)), torch.randint(0, 64, (count, 8))
    codes, blocks = torch.randint(0, 16, (count, 8, 32)), torch.zeros(count, 144, dtype=torch.int64)
    units = torch.tensor([d, dmin], dtype=torch.float16)
    blocks[:, :4] = units.view(torch.uint8)
    for j in range(8):
        blocks[:, 16 + 32 * (j // 2) : 48 + 32 * (j // 2)] |= codes[:, j] << 4 * (j % 2)
        if j < 4:
            blocks[:, 4 + j], blocks[:, 8 + j] = scales[:, j], mins[:, j]
        else:
            blocks[:, 8 + j] = scales[:, j] % 16 | mins[:, j] % 16 << 4
            blocks[:, j] |= scales[:, j] // 16 << 6
            blocks[:, 4 + j] |= mins[:, j] // 16 << 6
    d, dmin = units.double()
    return blocks.byte().view(n, k // 256 * 144), (
        d * scales[..., None] * codes - dmin * mins[..., None]
    ).view(n, k)


def q6k_blocks(n, k, d=2.0**-4, most_scale=127):
    """Bytes (N, K / 256 * 210) with any codes, and their weights as the gguf package reads them."""
    if not n * k:
        return torch.zeros(n, k // 256 * 210, dtype=torch.uint8), torch.zeros(n, k, dtype=torch.float64)
    blocks = torch.randint(0, 256, (n * k // 256, 210), dtype=torch.uint8)
    blocks[:, 192:208] = torch.randint(-most_scale - 1, most_scale + 1, (len(blocks), 16)).byte()
    blocks[:, 208:] = (d / torch.randint(1, 3, (len(blocks), 1))).half().view(torch.uint8)
    blocks = blocks.view(n, k // 256 * 210)
    return blocks, torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.Q6_K)).double()


def nvfp4_matrix(*shape, device="cpu"):
    """Any bytes, and power-of-two scales, so that fp32 sums are exact."""
    codes = torch.randint(0, 256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(1, 3, (*shape[:-1], shape[-1] // 16), device=device).to(torch.float8_e4m3fn)
    return codes, scales


def batch_last(codes, scales):
    """As GPU MODE's problems pass them: (rows, K/2, L), and tiles as (32, 4, rows/128, 4, K/64, L)."""
    batch, rows, half_k = codes.shape
    tiles = nvfp4.tile_scales(scales).view(batch, rows // 128, half_k // 32, 32, 4, 4)
    return codes.view(torch.float4_e2m1fn_x2).permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)


@dataclass
class Case:
    op: str
    arguments: list
    keywords: dict
    expected: torch.Tensor

    def run(self, dispatcher, arguments=None, **keywords):
        return getattr(dispatcher, self.op, dispatcher.linear)(
            *(arguments or self.arguments), **{**self.keywords, **keywords}
        )


def case_of(problem, device="cpu"):
    """An operation's own arguments for a problem, with a batch only if it has several."""
    batch, m, n, k = (problem.batch,) * (problem.batch != 1), problem.m, problem.n, problem.k
    dtype, keywords = TORCH_DTYPES[problem.out_dtype], {"scale_layout": problem.scale_layout}
    lay_out = nvfp4.tile_scales if problem.scale_layout == "tiled" else torch.clone
    matrix = partial(nvfp4_matrix, *batch, device=device)
    if problem.dtype == "fp4_e2m1":
        matrices = [matrix(rows, k) for rows in (m, n, n)[: 3 if problem.op == "nvfp4_dual_gemm" else 2]]
        a, *weights = (decode(*each) for each in matrices)
        first, *gated = (a @ each.mT for each in weights)
        # Sums are multiples of a quarter, and on multiples of 32 SiLU is ReLU.
        keywords |= {"alpha1": 128.0, "alpha2": 2.0**-16} if gated else {"alpha": 0.25}
        expected = (first * 128).relu() * gated[0] * 2**-16 if gated else first * 0.25
        arguments = [*(codes for codes, _ in matrices), *(lay_out(scales) for _, scales in matrices)]
        return Case(problem.op, arguments, keywords, expected.float().half())
    x = integers(*batch, m, k, dtype=dtype, device=device)
    biases = [integers(n, dtype=dtype, device=device, top=9)] * problem.has_bias
    if problem.op == "q4k_linear":
        # With larger scales, some weights need more bits than bf16 has.
        blocks, weights = q4k_blocks(n, k, most_scale=17 if dtype == torch.bfloat16 else 63)
        given, weights, keywords = (
            [QuantizedWeight.from_stored("q4k", blocks.to(device))],
            weights.to(device),
            {},
        )
    elif problem.op == "q6k_linear":
        blocks, weights = q6k_blocks(n, k, most_scale=7 if dtype == torch.bfloat16 else 63)
        given, weights, keywords = (
            [QuantizedWeight.from_stored("q6k", blocks.to(device))],
            weights.to(device),
            {},
        )
    elif problem.scale_mode != "nvfp4":
        (*given, weights), keywords = exact_weight(format_of(problem).spec.name, n, k, device=device), {}
    else:
        codes, scales = matrix(n, k)
        given, weights, keywords["alpha"] = [codes, lay_out(scales)], decode(codes, scales) * 0.25, 0.25
    return Case(problem.op, [x, *given, *biases], keywords, (x.double() @ weights.mT + sum(biases)).to(dtype))
