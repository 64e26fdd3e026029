"""The layer in plain torch. It sorts the slots by expert, and needs memory only for those."""

import torch

from lt_tuner.adapters.pytorch import autocast_off
from lt_tuner.formats.base import Packed
from lt_tuner.formats.table import FORMATS
from lt_tuner.ops.call import Matmul
from lt_tuner.ops.groups import group_by_group, grouped_product
from lt_tuner.ops.product import combined
from lt_tuner.problems.formats import SPEC_OF_SCALE_MODE


def layer(
    glu: str,
    scale_mode: str,
    matmul: Matmul,
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *scales: torch.Tensor,
) -> torch.Tensor:
    experts, top = len(gate_up), ids.shape[-1]
    is_real = (ids >= 0) & (ids < experts)
    ranked, order = ids.where(is_real, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(experts, device=x.device), right=True, out_int32=True)

    def multiply(rows: torch.Tensor, matrices: torch.Tensor, index: int) -> torch.Tensor:
        if not scales:
            return grouped_product(matmul, rows, matrices.mT, ends)
        (_, n, k), format = matrices.shape, FORMATS[SPEC_OF_SCALE_MODE[scale_mode].name]

        def weights_of(expert: int) -> torch.Tensor:
            own = Packed(matrices[expert], scales[index][expert])
            return format.decode(own, slice(0, n), slice(0, k), torch.float32).T.to(wide)

        wide = torch.promote_types(x.dtype, torch.float32)
        return group_by_group(matmul, rows.to(wide), weights_of, ends, n).to(x.dtype)

    with autocast_off(x.device.type):
        inner = down.shape[2]
        both = multiply(x.unsqueeze(0).flatten(0, -2)[order // top], gate_up, 0)
        results = multiply(combined([both[:, :inner], both[:, inner:]], glu, None), down, 1)
        by_slot = results[order.argsort()].view(*ids.shape, x.shape[-1])
        factors = weights.where(is_real, 0).to(torch.promote_types(x.dtype, torch.float32))
        return (by_slot * factors[..., None]).sum(-2).to(x.dtype)
