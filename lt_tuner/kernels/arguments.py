"""The macros, constants and operands that the launches of the decoding kernels share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd
from types import MappingProxyType

from lt_tuner.formats.base import STEP, WeightFormat
from lt_tuner.formats.fp8.scale_grid import SCALE_DTYPES, grid_specs
from lt_tuner.formats.operands import matrices_of, operand_specs, weights_of
from lt_tuner.formats.table import formats_of
from lt_tuner.problems.formats import MIXED
from lt_tuner.problems.fusion import MOST_MATRICES, fusion_of
from lt_tuner.problems.problem import ACTIVATIONS, Problem, bias_dtype, same_at_every_m
from lt_tuner.problems.scale_modes import BLOCKS, BLOCKWISE
from lt_tuner.solvers.base import Bindings

Macros = Mapping[str, int | str]
ScaleGrid = Mapping[str, int]  # the fields of the struct in scale_grid.cuh
Fields = Mapping[str, str | None]  # for each operand, the kernel's argument that takes its address
UNQUANTISED = "unquantised.cuh"


def decoder_header(weights: WeightFormat) -> str:
    return f"{weights.spec.name}/decoder.cuh"


@dataclass(frozen=True)
class Arguments:
    """A product with quantised weights, as one call binds it."""

    problem: Problem
    bindings: Bindings = field(default_factory=Bindings)

    def at(self, m: int) -> "Arguments":
        """Returns those of the same call on so many rows of x."""
        return self if m == self.problem.m else replace(self, problem=self.problem.at(m))

    @property
    def siblings(self) -> Sequence["Arguments"]:
        """The arguments of each weight matrix's own product."""
        return [self]

    @property
    def decoder(self) -> Macros:
        """The macros of decoders.cuh, and the type of x."""
        return _decoder(self.problem)

    @property
    def fastest_decoder(self) -> Macros:
        """As `decoder`, for a kernel that can rescale bf16 x. FP8 decodes to fp16 in a fifth of the work."""
        is_fused = self.problem.fusion or self.problem.top_k
        return {**self.decoder, "HALF": "fp16"} if is_fused and self.scales_sums else self.decoder

    @property
    def scales_sums(self) -> bool:
        return any(each.scales_sums for each in formats_of(self.problem))

    @property
    def orders(self) -> tuple[int, ...]:
        """The byte of each matrix's scales at which the order of its columns starts, or 0 if it has none."""
        return _orders(self.problem)

    @property
    def epilogue(self) -> dict[str, int | str]:
        problem = self.problem
        return {
            "OUT": problem.out_dtype,
            "BIAS": bias_dtype(problem),
            "ACTIVATION": ACTIVATIONS.index(problem.activation),
        }

    def grid(self, name: str) -> ScaleGrid | None:
        """Returns the layout of `scale_a` or `scale_b`, if those are scales of the fp32 sums."""
        problem = self.problem
        grids = {**grid_specs(problem), **self.bindings.specs} if self.scales_sums else {}
        if (spec := grids.get(name)) is None:
            return None
        rows, _ = BLOCKS[problem.scale_mode][name == "scale_b"]
        return {
            "row_bits": 7 if rows == 128 else 0,
            "down": spec.strides[0] * spec.dtype.itemsize * (spec.shape[0] > 1),
            "along": spec.strides[1] * spec.dtype.itemsize * (spec.shape[1] > 1),
            "type": SCALE_DTYPES.index(spec.dtype),
        }

    @property
    def alphas(self) -> list[float]:
        """Each weight matrix's alpha where the call gives a number, and otherwise 1."""
        return [self.bindings.numbers.get(f"alpha_{name}", 1.0) for name in weights_of(self.problem)]

    def fields(self, by_operand: Fields) -> list[str | None]:
        """Returns the field for each operand's address, in a launch's order. A number has no address."""
        return [by_operand[name] for name in _operands(self.problem) if name not in self.bindings.numbers]

    @property
    def matrix_strides(self) -> list[int]:
        """The strides of each weight matrix's codes, and then of their scales."""
        return self.strides(*matrices_of(self.problem))

    def strides(self, *names: str) -> list[int]:
        """Returns the bytes from one batch to the next in each of these operands."""
        specs, given = operand_specs(self.problem), self.bindings.batch_strides
        if self.scales_sums:  # all batches share a grid
            given = {**given, "scale_a": 0, "scale_b": 0}
        return [
            given.get(name, specs[name].strides[0]) * specs[name].dtype.itemsize if name in specs else 0
            for name in names
        ]


@same_at_every_m
def _decoder(problem: Problem) -> MappingProxyType[str, int | str]:
    formats = formats_of(problem)
    macros: dict[str, int | str] = {
        "IN": problem.dtype,
        "HALF": "bf16" if problem.dtype == "bf16" else "fp16",
    }
    if formats:
        weights = formats[0]
        macros |= {
            "DECODER": decoder_header(weights),
            "FORMAT": problem.dtype_b if weights.scales_sums else weights.decoder,  # FP8 has two types
            "IN": weights.decoder if problem.dtype == weights.spec.dtype else problem.dtype,
            "TILED": problem.scale_layout == "tiled",
            "ACCESS": gcd(problem.k * weights.bits // 8, 16),
            "BLOCKWISE": problem.scale_mode in BLOCKWISE,
            "RAGGED": problem.k % STEP > 0,
        }
    else:
        macros |= {"DECODER": UNQUANTISED, "FORMAT": "Unquantised", "ACCESS": 16, "BLOCKWISE": False}
    if problem.scale_mode == MIXED:
        for index, each in enumerate((formats * 2)[1:MOST_MATRICES], 1):
            macros |= {f"DECODER{index}": decoder_header(each), f"FORMAT{index}": each.decoder}
    return MappingProxyType(macros)


@same_at_every_m
def _orders(problem: Problem) -> tuple[int, ...]:
    widths = fusion_of(problem).widths
    return tuple(each.order_at(n, problem.k) for each, n in zip(formats_of(problem), widths, strict=False))


@same_at_every_m
def _operands(problem: Problem) -> tuple[str, ...]:
    return tuple(operand_specs(problem))
