"""A weight matrix in Q4_K, ready for `dispatcher.q4k_linear`."""

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.k_quant import KQuantWeight
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.q4k.fit import fit_blocks


class Q4KWeight(KQuantWeight):
    """An (N, K) matrix at 5 bits a weight. Make one with `from_blocks`, `from_gguf` or `quantize`."""

    _format = q4k

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> "Q4KWeight":
        """Fits Q4_K blocks to floating-point weights (N, K), on their device."""
        if not isinstance(weights, torch.Tensor) or not weights.is_floating_point():
            kind = getattr(weights, "dtype", type(weights).__name__)
            raise InputError(f"only a floating-point torch tensor can be quantised, not {kind}")
        if weights.dim() != 2 or weights.shape[1] % q4k.BLOCK:
            raise InputError(f"weights must be (N, K), with K a multiple of 256, not {tuple(weights.shape)}")

        def blocks_of(rows: torch.Tensor) -> torch.Tensor:
            values = rows.float()
            cls._check_range(values)
            return fit_blocks(values)

        return cls._repacked(weights.detach(), weights.shape[1], blocks_of)
