"""How the operands of the 4-bit products lie in memory, and the values that they stand for."""

from collections.abc import Sequence

import torch

from lt_tuner.formats import e2m1, nvfp4, q4k, scale_tiles
from lt_tuner.formats.dtypes import TORCH_DTYPES
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.four_bit import Places, is_q4k
from lt_tuner.problems.problem import Problem, ceil_div

# Of batches, rows and K.
Ranges = tuple[slice, slice, slice]


def operand_specs(problem: Problem) -> list[Spec]:
    places, batch, k = Places.of(problem), problem.batch, problem.k
    specs = {0: Spec.dense((batch, problem.m, k), TORCH_DTYPES[problem.dtype])}
    for place, scales in places.scales.items():
        rows = problem.n if place else problem.m
        if is_q4k(problem):
            shapes = q4k.packed_shapes(rows, k)
            specs[place], specs[scales] = map(Spec.dense, shapes, (torch.uint8, torch.float16))
        else:
            specs[place] = Spec.dense((batch, rows, k // 2), torch.uint8)
            specs[scales] = Spec.dense(
                (batch, nvfp4.scale_count(rows, k, problem.scale_layout)), nvfp4.SCALE_DTYPE
            )
    if places.bias:
        specs[places.bias] = Spec.dense((problem.n,), TORCH_DTYPES[problem.out_dtype])
    specs |= dict.fromkeys(places.alphas, Spec.dense((), torch.float32))
    return [specs[place] for place in range(len(specs))]


def decode(
    problem: Problem, operands: Sequence[torch.Tensor], place: int, at: Ranges, dtype: torch.dtype
) -> torch.Tensor:
    """A (batch, rows, K) block of x or of a weight matrix, before any alpha."""
    scales = Places.of(problem).scales.get(place)
    if scales is None:
        return operands[place][at].to(dtype)
    batches, rows, ks = at
    unit = q4k.STEP if is_q4k(problem) else nvfp4.BLOCK
    units = slice(ks.start // unit, ceil_div(ks.stop, unit))
    if is_q4k(problem):
        values = q4k.unpack(operands[place][units, rows], operands[scales][units, rows]).weights(dtype)[None]
    else:
        codes = operands[place][batches, rows, units.start * unit // 2 : units.stop * unit // 2]
        factors = nvfp4_scales(problem, operands[scales][batches], rows, units)
        values = (e2m1.unpack(codes).unflatten(-1, (-1, unit)) * factors[..., None]).flatten(-2).to(dtype)
    return values.narrow(-1, ks.start % unit, ks.stop - ks.start)


def nvfp4_scales(problem: Problem, scales: torch.Tensor, rows: slice, columns: slice) -> torch.Tensor:
    """That block of scales (batch, bytes) in the problem's layout, as fp32."""
    width = problem.k // nvfp4.BLOCK
    if problem.scale_layout == "plain":
        return scales.reshape(len(scales), -1, width)[:, rows, columns].float()
    down, across = (torch.arange(part.start, part.stop, device=scales.device) for part in (rows, columns))
    codes = scales.view(torch.uint8)[:, scale_tiles.places(down[:, None], across, width)]
    return codes.view(nvfp4.SCALE_DTYPE).float()
