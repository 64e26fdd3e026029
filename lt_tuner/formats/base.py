"""What a weight format provides to the kernels, the gates, the layers and the checkpoint readers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.blocks import Ranges
from lt_tuner.formats.spec import Spec
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import FormatSpec

STEP = 128  # values of K that the main loops take at a time

Rows = slice | torch.Tensor
Tensors = tuple[torch.Tensor, ...]


class Packed(NamedTuple):
    """A weight matrix in its device layout. N is the second last dimension of its codes."""

    codes: torch.Tensor
    scales: torch.Tensor
    alpha: torch.Tensor | float | None = None  # multiplies every weight
    extra: Any = None  # whatever else `unpack` needs, kept on the host
    layout: str = "plain"  # of the scales


class WeightFormat(ABC):
    """A format's folder has one instance, `FORMAT` in format.py, beside its decoder.cuh."""

    decoder: str  # the type in decoder.cuh
    bits: int  # of a code
    step_bytes: int  # of one row's codes and scales, as a kernel's stage holds them
    solver = "decoding"  # its kernels' name in records

    stored: tuple[str, ...] = ("weight",)  # the names of its standard tensors, as a `state_dict` has them
    optional: tuple[str, ...] = ()  # those that may follow, or be None
    has_alpha = False
    has_quantizer = False
    largest_weight = torch.finfo(torch.float32).max  # that the quantiser always takes
    packs_stacks = False  # whether `pack` and `unpack` take a whole stack of matrices
    scales_sums = False  # whether kernels apply its scales to the fp32 sums, and not to the weights
    is_rounded = False  # whether kernels round its weights to 16 bits

    def __init__(self, spec: FormatSpec) -> None:
        self.spec = spec

    def __repr__(self) -> str:
        return self.spec.title

    def in_mode(self, scale_mode: str) -> "WeightFormat":
        """Returns the format with that scale mode's decoder and layout, where those differ by mode."""
        return self

    @abstractmethod
    def pack(self, *stored: Any) -> Packed:
        """Checks the standard tensors, and converts them to the device layout on their own device."""

    @abstractmethod
    def unpack(self, packed: Packed) -> tuple[Any, ...]:
        """Returns the standard tensors that `pack` was given."""

    def row_shape(self, k: int) -> tuple[int, ...]:
        """Returns the shape of a row of the first standard tensor."""
        return (k * self.bits // 8,)

    def alike(self, matrices: Sequence[Packed]) -> Sequence[Packed]:
        """Returns the matrices in one scale mode, where `pack` chooses that by their values."""
        return matrices

    def check_values(self, packed: Packed, keys: Sequence[str]) -> None:  # noqa: B027
        """Raises InputError for damage that `pack` lets through. `keys` name the standard tensors."""

    def quantize(self, weights: torch.Tensor) -> Tensors:
        """Returns the standard tensors for floating-point weights (N, K)."""
        raise UnsupportedError(f"lt-tuner reads {self} weights, but cannot quantise to {self}")

    @abstractmethod
    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        """Returns (N, K), after the size of any stack."""

    def check(self, codes: torch.Tensor, scales: torch.Tensor, scale_layout: str) -> str:
        """Returns the scale mode of a call's tensors, and raises InputError if they do not go together."""
        return self.spec.scale_modes[0]

    @abstractmethod
    def decode(self, packed: Packed, rows: Rows, ks: slice, dtype: torch.dtype) -> torch.Tensor:
        """The reference decoder: returns those rows and columns of the weights, before any alpha."""

    @abstractmethod
    def specs(self, problem: Problem, rows: int) -> tuple[Spec, Spec]:
        """Returns how plans expect the codes and the scales of a matrix with so many rows."""

    def order_at(self, n: int, k: int) -> int:
        """Returns the byte of the scales at which the columns' order starts, or 0 if they are in place."""
        return 0

    def bound_scales(self, problem: Problem, scales: torch.Tensor) -> Spec | None:
        """Returns the layout of scales that differ from their spec, if plans can read them in place."""
        return None

    def as_given(
        self, codes: torch.Tensor, scales: torch.Tensor, layout: str, batches: slice | int
    ) -> Packed:
        """Views a plan's codes and scales in the shapes that a call gives them."""
        return Packed(codes, scales)

    @abstractmethod
    def write_test_data(
        self, packed: Packed, at: Ranges, values: torch.Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        """Stores `values` in that block of a plan's operands, as codes under scales from 0.5 to 1.

        If `exact`, the values are small integers, and the weights must decode with no rounding.
        """

    def draw_test_scales(self, scales: torch.Tensor, exact: bool, generator: torch.Generator) -> None:
        """Fills a plan's scales, unless `write_test_data` writes them with the codes."""
        fill_scales(scales, 0.5, exact, generator)

    def factors(self, scales: torch.Tensor) -> torch.Tensor:
        """Views the floating-point values to which all weights are proportional."""
        return scales

    def scale_rows(self, packed: Packed, rows: slice, power: int) -> None:
        """Multiplies those rows of one matrix of test data by a power of two."""
        factors = self.factors(packed.scales)[..., rows, :]
        factors.copy_(factors.float() * 2.0**power)


def indices(part: Rows, device: torch.device) -> torch.Tensor:
    return torch.arange(part.start, part.stop, device=device) if isinstance(part, slice) else part


def fill_scales(scales: torch.Tensor, size: float, exact: bool, generator: torch.Generator) -> torch.Tensor:
    """Draws values from `size` to twice that, or if `exact` only those two."""
    values = torch.empty(scales.shape, dtype=torch.float32, device=scales.device)
    if exact:
        values.random_(1, 3, generator=generator)
    else:
        values.uniform_(1, 2, generator=generator)
    return scales.copy_(values.mul_(size))
