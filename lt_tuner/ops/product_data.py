"""The data on which products are verified. docs/how-it-works.md gives the reasoning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import NamedTuple

import torch

from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.problems.problem import FP8, GELUS, Problem, is_full_fp32

# Hopper's FP8 tensor cores keep this many bits of a sum. tests/gpu measures it.
FP8_ACCUMULATOR_BITS = 14

# A sum this many standard deviations out turns up once in billions.
_SIGMAS = 6.4

_END_OF_K = 512  # positions, which is few enough for exact sums


class Block(NamedTuple):
    """A block of a or of b.T to draw, where both are (batch, rows, K)."""

    batches: slice
    rows: slice
    ks: slice
    generator: torch.Generator

    def empty(self) -> torch.Tensor:
        shape = [part.stop - part.start for part in (self.batches, self.rows, self.ks)]
        return torch.empty(shape, dtype=torch.float32, device=self.generator.device)

    def integers(self, low: int, high: int) -> torch.Tensor:
        return self.empty().random_(low, high + 1, generator=self.generator)

    def chance(self, probability: float) -> torch.Tensor:
        return self.empty().bernoulli_(min(probability, 1.0), generator=self.generator)

    def signs(self) -> torch.Tensor:
        return self.chance(0.5).mul_(2).sub_(1)

    def normal(self) -> torch.Tensor:
        return self.empty().normal_(generator=self.generator)

    def indices(self, part: slice) -> torch.Tensor:
        return torch.arange(part.start, part.stop, device=self.generator.device)


Draw = Callable[[Block], torch.Tensor]


@dataclass(frozen=True)
class Data:
    name: str
    draw_a: Draw
    draw_b: Draw
    draw_bias: Draw
    unit: float  # multiplies the product, by way of a or of its scales
    whole: bool = True  # integers, which call for power-of-two scales
    rtol: float = 0.0
    atol: float = 0.0


def gate_data(problem: Problem) -> list[Data]:
    exact, large = _signed(problem), [_large(problem, cancel) for cancel in (False, True)]
    # With few outputs and a long K the exact data's sums grow until rounding hides the loss of a few terms.
    is_coarse = exact_density(problem, 2.5) * max(problem.m, problem.n) < 1
    end = replace(exact, name="end_of_k", draw_b=partial(_end_of_k, exact.draw_b, problem.k))
    return [exact, *[end] * is_coarse, *large, *_like_sgemm(problem), _random(problem)]


def _end_of_k(draw: Draw, k: int, block: Block) -> torch.Tensor:
    return draw(block).mul_(block.indices(block.ks) >= k - _END_OF_K)


def exact_density(problem: Problem, mean_square: float) -> float:
    """Returns the share of terms that keeps sums among the integers that the output type holds exactly."""
    largest = 256 if problem.activation in GELUS or problem.out_dtype == "bf16" else 2048
    of_scales = 2.5**2 if problem.scale_mode not in ("none", "tensor", "row") else 1
    return (largest / _SIGMAS) ** 2 / (mean_square * of_scales) / problem.k


def _signed(problem: Problem) -> Data:
    """Returns the exact gate's data, whose sums stay so small that one lost term shows."""
    density = exact_density(problem, 2.5)

    def dense(block: Block) -> torch.Tensor:
        return block.signs().mul_(block.integers(1, 2))

    def sparse(block: Block) -> torch.Tensor:
        # However sparse, every position along K counts in at least one row.
        owner = block.indices(block.ks) % max(problem.m, problem.n) == block.indices(block.rows)[:, None]
        return block.chance(density).masked_fill_(owner, 1).mul_(block.signs())

    # On multiples of 16, GELU is exactly ReLU.
    unit = 32.0 if problem.activation in GELUS else 1.0
    a, b = (dense, sparse) if problem.n >= problem.m else (sparse, dense)
    return Data("exact", a, b, partial(_whole_bias, unit), unit)


def _large(problem: Problem, cancel: bool) -> Data:
    """Returns data whose partial sums are exact in fp32, and far beyond what 16 bits hold."""
    total = 2 ** (FP8_ACCUMULATOR_BITS - 2) if problem.fast_accum else 2**20
    top = max(1, min(127 if problem.scale_mode == "none" else 3, int(2 * sqrt(total / problem.k))))
    density = total / (problem.k * (top / 2) ** 2)

    def a(block: Block) -> torch.Tensor:
        return block.integers(0, top)

    def b(block: Block) -> torch.Tensor:
        values = a(block) if density >= 1 else a(block).mul_(block.chance(density))
        return values.mul_(torch.where(block.indices(block.ks) < problem.k // 2, 1, -1)) if cancel else values

    unit = 2.0**-8 if problem.out_dtype == "fp16" else 1.0
    slack = _gelu_slack(problem)
    rtol = slack and slack + 2 * _epsilon(problem)
    name = "cancelling" if cancel else "non_negative"
    return Data(name, a, b, partial(_whole_bias, unit), unit, rtol=rtol, atol=4 * slack)


def _like_sgemm(problem: Problem) -> list[Data]:
    """Returns data on which fp32 products from narrower planes go wrong most easily."""
    if problem.op != "matmul" or not is_full_fp32(problem.dtype) or _gelu_slack(problem):
        return []

    def positive(block: Block) -> torch.Tensor:
        return block.empty().uniform_(2.0**-10, 1, generator=block.generator)

    def with_infinity(block: Block) -> torch.Tensor:
        return positive(block).masked_fill_(_is_first(block), torch.inf)

    def any_size(block: Block) -> torch.Tensor:
        """Every bit of the mantissa is in use, from the subnormals up, and one value is the largest float."""
        bits = torch.empty_like(block.empty(), dtype=torch.int32).random_(
            0, 200 << 23, generator=block.generator
        )
        return bits.view(torch.float32).masked_fill_(_is_first(block), torch.finfo().max).mul_(block.signs())

    def one_hot(block: Block) -> torch.Tensor:
        return block.signs().mul_(
            block.indices(block.ks) == block.indices(block.rows)[:, None] * 37 % problem.k
        )

    def zeros(block: Block) -> torch.Tensor:
        return block.empty().zero_()

    # Sums that are truncated drift with K, where rounding errors grow only with its root.
    drift = Data(
        "positive", with_infinity, positive, positive, 1.0, False, 2.0**-24 * (2 * sqrt(problem.k) + 16)
    )
    one_hots = [
        Data("one_hot_b", any_size, one_hot, zeros, 1.0),
        Data("one_hot_a", one_hot, any_size, zeros, 1.0),
    ]
    return [*one_hots * (problem.dtype == "fp32"), drift]


def _is_first(block: Block) -> torch.Tensor:
    return (block.indices(block.rows)[:, None] == 0) & (block.indices(block.ks) == 0)


def _random(problem: Problem) -> Data:
    """Returns Gaussian data, scaled so that outputs are about 1."""
    if problem.dtype == "int8":
        draw = partial(Block.integers, low=-128, high=127)
        return Data("random", draw, draw, draw, 1.0)
    slack = _gelu_slack(problem)
    rtol = _epsilon(problem) * (2 if slack else 1) + slack
    atol = _summation_error(problem) + 4 * slack
    return Data("random", Block.normal, Block.normal, Block.normal, 1 / sqrt(problem.k), False, rtol, atol)


def _summation_error(problem: Problem) -> float:
    """Returns the most that a sound accumulator loses on the random data."""
    k = problem.k
    if is_full_fp32(problem.dtype):
        return 2.0**-24 * (12 * sqrt(k) + 32)
    # Tensor cores truncate, so their errors add up where rounding errors would cancel.
    truncation = 2.0**-23 * (k / 2 + 32)
    if problem.dtype == "tf32":
        return truncation + 10 * 2.0**-10
    if problem.dtype in FP8:
        return truncation + 2.0 ** (1 - FP8_ACCUMULATOR_BITS) * (64 + (k / 4 if problem.fast_accum else 0))
    return truncation


def _gelu_slack(problem: Problem) -> float:
    """Returns the error to allow in GELU. The hardware's tanh has 11 bits, too few only for true fp32."""
    if problem.activation not in GELUS:
        return 0.0
    return 2.0**-19 if is_full_fp32(problem.dtype) else 2.0**-10


def _epsilon(problem: Problem) -> float:
    dtype = TORCH_DTYPES[problem.out_dtype]
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _whole_bias(unit: float, block: Block) -> torch.Tensor:
    return block.integers(-4, 4).mul_(2 * unit)
