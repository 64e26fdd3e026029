"""A linear layer for each format. Each is made from the tensors of its `state_dict`, or by `quantize`."""

from typing import Any, ClassVar

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.blocks import row_ranges
from lt_tuner.formats.fp8.scale_grid import decoded
from lt_tuner.formats.k_quant import KQuantWeight, Q6KWeight
from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.q4k.fit import fit_blocks
from lt_tuner.formats.q4k_weight import Q4KWeight
from lt_tuner.formats.q6k import format as q6k
from lt_tuner.formats.spec import HALVES
from lt_tuner.nn.base import QuantizedLinear, multiply
from lt_tuner.nn.packed import PackedModule
from lt_tuner.ops.call import Function
from lt_tuner.ops.fp8_linear.call import FP8_LINEAR, W8A16_LINEAR, scale_mode_of
from lt_tuner.ops.quantized.call import NVFP4_LINEAR, Q4K_LINEAR, Q6K_LINEAR

_E4M3 = torch.float8_e4m3fn


def fp8_function(quantize_x: bool) -> Function:
    return FP8_LINEAR if quantize_x else W8A16_LINEAR


class KQuantLinear(QuantizedLinear):
    """`weight` is GGML's blocks: N rows of bytes."""

    stored = ("weight",)
    k_multiple = q4k.BLOCK
    _x_dtypes = (*HALVES, torch.float32)
    _kind: ClassVar[type[KQuantWeight]]
    _function: ClassVar[Function]

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        check_tensors("weight", [weight])
        packed = self._kind.from_blocks(weight)
        (n, k), (codes, scales) = packed.shape, packed._packed
        super().__init__((n, k), bias, dtype, codes=codes, scales=scales)

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        return multiply(self._function, (), x, self.codes, self.scales, self.bias, x_dtypes=self._x_dtypes)

    def _groups(self, rows: slice | torch.Tensor) -> Any:
        return self._kind._format.unpack(self.codes[:, rows], self.scales[:, rows])

    def _decoded(self, rows: slice | torch.Tensor) -> torch.Tensor:
        weights: torch.Tensor = self._groups(rows).weights(torch.float32)
        return weights

    def _standard(self) -> tuple[torch.Tensor, ...]:
        width = self.in_features // q4k.BLOCK * self._kind._format.BLOCK_BYTES
        blocks = self.codes.new_empty((self.out_features, width), dtype=torch.uint8)
        for rows in row_ranges(self.out_features, self.in_features):
            blocks[rows] = self._blocks(rows).flatten(1)
        return (blocks,)

    def _blocks(self, rows: slice) -> torch.Tensor:
        raise NotImplementedError


class Q4KLinear(KQuantLinear):
    _kind, _function = Q4KWeight, Q4K_LINEAR

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__(weight, bias, dtype=dtype)
        # Repacking rounds the scales. Only `state_dict` needs GGML's own, so they stay on the host.
        blocks = weight.flatten(1).unflatten(1, (-1, q4k.BLOCK_BYTES))
        self._headers = blocks[..., : q4k.HEADER_BYTES].contiguous().cpu().numpy().copy()

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> "Q4KLinear":
        blocks = [fit_blocks(weights[rows].float()) for rows in row_ranges(*weights.shape)]
        return cls(torch.cat(blocks), dtype=weights.dtype)

    def _blocks(self, rows: slice) -> torch.Tensor:
        codes = self._groups(rows).codes
        return q4k.with_codes(codes.new_tensor(self._headers[rows]), codes.unflatten(1, (-1, 8)))

    def _copy(self, other: PackedModule, assign: bool) -> None:
        super()._copy(other, assign)
        self._headers = other._headers  # type: ignore[assignment]


class Q6KLinear(KQuantLinear):
    _kind, _function = Q6KWeight, Q6K_LINEAR

    def _blocks(self, rows: slice) -> torch.Tensor:
        return q6k.write_blocks(self._groups(rows))


class NVFP4Linear(QuantizedLinear):
    """As ModelOpt stores it: bytes (N, K/2), e4m3 scales (N, K/16), and one scale that multiplies all."""

    stored = ("weight", "weight_scale", "weight_scale_2")
    k_multiple = nvfp4.BLOCK
    alpha: torch.Tensor

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        weight_scale_2: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        codes, scales = nvfp4.check_values("weight", weight), nvfp4.check_scales("weight_scale", weight_scale)
        check_tensors("weight_scale_2", [weight_scale_2])
        check_together("NVFP4Linear", [codes, scales, weight_scale_2])
        n, k = len(codes), 2 * codes.shape[-1]
        if codes.dim() != 2 or scales.shape != (n, k // nvfp4.BLOCK) or weight_scale_2.numel() != 1:
            shapes = ", ".join(str(tuple(each.shape)) for each in (codes, scales, weight_scale_2))
            raise InputError(
                f"NVFP4 has weights (N, K/2), scales (N, K/16) and one global scale, not {shapes}"
            )
        super().__init__(
            (n, k), bias, dtype, codes=codes, scales=scales, alpha=weight_scale_2.float().reshape(())
        )

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> "NVFP4Linear":
        alpha = nvfp4.alpha_for(float(torch.linalg.vector_norm(weights, torch.inf)))
        parts = [nvfp4.quantize(weights[rows], alpha=alpha) for rows in row_ranges(*weights.shape)]
        codes, scales = torch.cat([each[0] for each in parts]), torch.cat([each[1] for each in parts])
        return cls(codes, scales, codes.new_tensor(alpha, dtype=torch.float32), dtype=weights.dtype)

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        return multiply(NVFP4_LINEAR, ("plain", None), x, self.codes, self.scales, self.bias, self.alpha)

    def _decoded(self, rows: slice) -> torch.Tensor:
        return nvfp4.dequantize(self.codes[rows], self.scales[rows], self.alpha)

    def _standard(self) -> tuple[torch.Tensor, ...]:
        return self.codes, self.scales, self.alpha


class FP8Linear(QuantizedLinear):
    """e4m3 weights (N, K), times one scale, one for each row, or one for each block of 128x128.

    With `quantize_x`, many rows of x are rounded to FP8 where that is faster. The `state_dict` has the
    weights as (1, N, K), since a plain layer would take codes of its own shape for weights.
    """

    stored = ("weight", "weight_scale")
    quantize_x = True

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        quantize_x: bool = True,
    ) -> None:
        check_tensors("weight weight_scale", [weight, weight_scale])
        weight = weight.squeeze(0) if weight.dim() == 3 else weight
        check_together("FP8Linear", [weight, weight_scale])
        self._mode = scale_mode_of(weight, weight_scale)
        scales = weight_scale.float().reshape(
            {"tensor": (), "row": (-1, 1)}.get(self._mode, weight_scale.shape)
        )
        super().__init__((len(weight), weight.shape[1]), bias, dtype, codes=weight, scales=scales)
        self.quantize_x = quantize_x

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> "FP8Linear":
        largest = torch.finfo(_E4M3).max
        sizes = torch.linalg.vector_norm(weights, torch.inf, 1, keepdim=True).float()
        scales = (sizes / largest).clamp_(min=torch.finfo().tiny)
        codes = weights.new_empty(weights.shape, dtype=_E4M3)
        for rows in row_ranges(*weights.shape):
            codes[rows] = (weights[rows] / scales[rows]).clamp_(-largest, largest)
        return cls(codes, scales, dtype=weights.dtype)

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        return multiply(fp8_function(self.quantize_x), (), x, self.codes, self.scales, self.bias)

    def _decoded(self, rows: slice) -> torch.Tensor:
        return decoded(self.codes, torch.atleast_2d(self.scales), self._mode, rows)

    def _standard(self) -> tuple[torch.Tensor, ...]:
        return self.codes[None], self.scales
