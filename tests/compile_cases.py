"""One call of each dispatcher function, with arguments for any M."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lt_tuner import dispatcher
from tests.experts_data import layer_inputs
from tests.format_data import LAYOUTS, exact_weight
from tests.four_bit_data import nvfp4_matrix
from tests.helpers import integers

N, K = 48, 256
FP8 = torch.float8_e4m3fn


class Case(NamedTuple):
    call: Callable
    arguments: Callable


def packed(*rows):
    """The codes of matrices with so many rows, and then their scales."""
    codes, scales = zip(*(nvfp4_matrix(count, K) for count in rows), strict=True)
    return (*codes, *scales)


CASES = {
    "matmul": Case(lambda a, b: dispatcher.matmul(a, b) + 1, lambda m: (integers(2, m, K), integers(K, N))),
    "int8": Case(
        dispatcher.matmul, lambda m: (integers(m, K, dtype=torch.int8), integers(N, K, dtype=torch.int8).T)
    ),
    "linear": Case(
        lambda *given: dispatcher.linear(*given, activation="relu", out_dtype=torch.float32),
        lambda m: (integers(m, K), integers(N, K), integers(N)),
    ),
    "scaled_matmul": Case(
        dispatcher.scaled_matmul,
        lambda m: (
            integers(m, K, dtype=FP8),
            integers(N, K, dtype=FP8).T,
            torch.tensor(0.5),
            torch.tensor(2.0),
        ),
    ),
    "fp8_linear": Case(
        dispatcher.fp8_linear,
        lambda m: (integers(m, K), integers(N, K, dtype=FP8), torch.tensor([[0.5, 2.0]]), integers(N)),
    ),
    "w8a16_linear": Case(
        lambda *given: dispatcher.fp8_linear(*given, quantize_x=False),
        lambda m: (integers(m, K), integers(N, K, dtype=FP8), torch.tensor(0.5)),
    ),
    "experts": Case(dispatcher.experts, lambda m: layer_inputs(m, 64, 24, 4, 2)),
    "grouped_matmul": Case(
        dispatcher.grouped_matmul,
        lambda m: (integers(m, K), integers(6, K, N), torch.tensor([0, 1, 1, 2, 2, m], dtype=torch.int32)),
    ),
    "decode_attention": Case(
        lambda q, k, cos, keys, values, position: dispatcher.decode_attention(
            q, k, -k, keys * 2, values * 2, position, window=4, rope=dispatcher.RoPE(cos, 1 - cos), scale=0.01
        ),
        lambda m: (
            *(integers(m, 1, heads, 32) for heads in (4, 2)),
            integers(m, 1, 32),
            *(integers(m, 2, 9, 32) for _ in range(2)),
            torch.arange(m) % 9,
        ),
    ),
    "cumsum": Case(lambda x: dispatcher.cumsum(x, 0), lambda m: (integers(m, N),)),
    "nvfp4_gemv": Case(
        lambda a, x, scale_a, scale_x: dispatcher.nvfp4_gemv(a, x[0], scale_a, scale_x[0], alpha=0.25),
        lambda m: packed(m, 1),
    ),
    **{
        f"{name}_linear": Case(
            getattr(dispatcher, f"{name}_linear", dispatcher.linear),
            lambda m, name=name: (integers(m, K), exact_weight(name, N, K)[0], integers(N)),
        )
        for name in LAYOUTS
    },
    "nvfp4_linear": Case(
        lambda x, weight, scale, alpha: dispatcher.nvfp4_linear(x, weight, scale, alpha=alpha),
        lambda m: (integers(m, K), *packed(N), torch.tensor(0.25)),
    ),
    "nvfp4_matmul": Case(
        lambda alpha, *given: dispatcher.nvfp4_matmul(*given, alpha=alpha), lambda m: (0.125, *packed(m, N))
    ),
    "nvfp4_dual_gemm": Case(
        lambda alpha, *given: dispatcher.nvfp4_dual_gemm(*given, alpha1=2**-6, alpha2=alpha),
        lambda m: (torch.tensor(2**-6), *packed(m, N, N)),
    ),
    "fused_linear": Case(
        lambda x, weight, scale, residual: dispatcher.fused_linear(
            x, dispatcher.NVFP4Weight(weight, scale, 0.25), residual=residual
        ),
        lambda m: (integers(m, K), *packed(N), integers(m, N)),
    ),
    "gated_linear": Case(
        lambda x, gate, up, norm: dispatcher.gated_linear(x, gate, up, norm=dispatcher.RMSNorm(norm)),
        lambda m: (integers(m, K), integers(N, K), integers(N, K), integers(K) / 4),
    ),
    "multi_linear": Case(
        lambda x, q, k, bias: torch.cat(
            [each.flatten() for each in dispatcher.multi_linear(x, [q, k], [None, bias])]
        ),
        lambda m: (integers(m, K), integers(N, K), integers(8, K), integers(8)),
    ),
}


def arguments(name, m, device):
    return [each if isinstance(each, float) else each.to(device) for each in CASES[name].arguments(m)]
