"""Calls of the fused products, with results in float64 that owe nothing to the package's own reference."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F

from lt_tuner import dispatcher, nvfp4
from tests.format_data import LAYOUTS, exact_weight
from tests.four_bit_data import nvfp4_matrix
from tests.fp8_data import MODES, dequantised, linear_case
from tests.helpers import integers
from tests.nvfp4_data import decode

FORMATS = ["dense", *MODES, *LAYOUTS, "g64_desc_act", "plain", "tiled"]  # the last two are NVFP4's
FUSIONS = ["norm 576 136 125", "norm silu 72 72", "gelu 40 40 residual", "gelu_tanh 40 40", "67 residual"]
# Siblings of several formats, which share a launch.
MIXTURES = [
    (["q4k", "q4k", "q6k"], "norm 576 136 125"),
    (["g64_desc_act", "q8_0", "g128_desc_act"], "norm 72 40 24"),
    (["iq4_xs", "int4"], "norm silu 72 72 residual"),
]
# As (kinds, fusion, K, M). Each kernel that can take fewer rows than it was planned for, whole and in pieces.
NEW_LENGTHS = [
    ("int4", "norm silu 72 72", 1280, 300),
    ("int4", "72 residual", 16_384, 1100),
    ("q4k", "136", 1280, 600),
    ("q4k", "136", 4096, 4200),
    ("g64_desc_act", "136", 1280, 70),
    ("g64_desc_act", "norm gelu 72 72 residual", 16_384, 600),
    ("row", "norm 576 136 125", 1280, 40),
    ("tiled", "norm 136 72", 1280, 135),
    (["g64_desc_act", "q8_0", "g128_desc_act"], "norm 72 40 24", 1280, 200),
]
GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def weight_of(kind, n, k, dtype, device="cpu", size=1.0):
    """A weight and its values, which bf16 holds exactly. `size` is a power of two."""
    if kind == "dense":
        weight = integers(n, k, dtype=dtype, device=device) * size / 16
        return weight, weight.double()
    if kind in MODES:
        _, weight, scale = linear_case(1, n, k, kind, device).tensors
        return dispatcher.FP8Weight(weight, scale * size / 4), dequantised(weight, scale * size / 4)
    if kind.endswith("desc_act"):
        return exact_weight("int4", n, k, size / 16, device, scale_mode=kind)
    if kind not in ("plain", "tiled"):
        return exact_weight(kind, n, k, size / 16, device)
    codes, scales = nvfp4_matrix(n, k, device=device)
    laid_out = nvfp4.tile_scales(scales) if kind == "tiled" else scales
    return dispatcher.NVFP4Weight(codes, laid_out, size / 64, kind), decode(codes, scales) * size / 64


@dataclass
class Case:
    x: torch.Tensor
    weights: list
    values: list
    biases: list
    gate: str | None = None
    extras: dict = field(default_factory=dict)  # norm and residual

    def run(self, **keywords):
        """A tuple of results."""
        keywords = {**self.extras, **keywords}
        if self.gate:
            pair = *self.weights, *self.biases
            return (dispatcher.gated_linear(self.x, *pair, activation=self.gate, **keywords),)
        if len(self.weights) == 1:
            return (dispatcher.fused_linear(self.x, *self.weights, *self.biases, **keywords),)
        return dispatcher.multi_linear(self.x, self.weights, self.biases, **keywords)

    def first(self, m):
        """The same call on copies of the first rows."""
        residual = {"residual": self.extras["residual"][:m].clone()} if "residual" in self.extras else {}
        return replace(self, x=self.x[:m].clone(), extras=self.extras | residual)

    def expected(self):
        x = self.x.double()
        if norm := self.extras.get("norm"):
            x = (
                x
                / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
                * (norm.weight.double() + norm.offset)
            )
        products = [
            x @ values.T + (0 if bias is None else bias.double())
            for values, bias in zip(self.values, self.biases, strict=True)
        ]
        if self.gate:
            products = [GATES[self.gate](products[0]) * products[1]]
        return [each + self.extras.get("residual", 0) for each in products]

    def check(self, results=None):
        for result, expected in zip(results or self.run(), self.expected(), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, self.x.dtype)
            errors = (result - expected).norm(dim=-1)
            assert (errors <= max(2 * torch.finfo(result.dtype).eps, 1e-5) * expected.norm(dim=-1)).all()


def fused_case(kinds, fusion, rows=(3,), k=512, dtype=torch.bfloat16, device="cpu", biased=()):
    """`fusion` is as "norm silu 72 72 residual". Each weight has another size, so that none can stand in."""
    torch.manual_seed(0)
    words = fusion.split()
    widths = [int(word) for word in words if word.isdigit()]
    kinds = [kinds] * len(widths) if isinstance(kinds, str) else kinds

    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    weights, values = zip(
        *(weight_of(kinds[at], n, k, dtype, device, 2.0**-at) for at, n in enumerate(widths)), strict=True
    )
    extras = {"residual": random(*rows, widths[0])} if "residual" in words else {}
    if "norm" in words:
        extras["norm"] = dispatcher.RMSNorm(random(k), 0.25, 1.0)
    biases = [random(n) if at in biased else None for at, n in enumerate(widths)]
    gate = next((word for word in words if word in GATES), None)
    return Case(random(*rows, k), list(weights), list(values), biases, gate, extras)
