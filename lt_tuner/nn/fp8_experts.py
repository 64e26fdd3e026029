"""A layer of experts whose weights stay in FP8."""

from collections.abc import Iterable
from typing import Any

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.fp8.scale_grid import decoded
from lt_tuner.formats.spec import HALVES
from lt_tuner.nn.experts import gate_of
from lt_tuner.nn.linear import FP8Linear
from lt_tuner.nn.packed import PackedModule
from lt_tuner.ops.experts.call import EXPERTS, check_matrices, scale_mode_of
from lt_tuner.ops.experts.operands import grid_shape

Stack = tuple[torch.Tensor, torch.Tensor]  # codes, and their scales


class FP8Experts(PackedModule):
    """It is called as transformers' layers of experts are. Its tensors are those of `dispatcher.experts`.

    As in `FP8Linear`, the `state_dict` gives codes a leading dimension of 1, and `quantize_x` allows x to be
    rounded to FP8. No kernel for experts does that.
    """

    # Not transformers' names, which it would split by expert when it saves them.
    stored = ("gate_up", "gate_up_scale", "down", "down_scale")
    replaced = ("gate_up_proj", "down_proj")
    # Saved as an empty tensor, which a plain model refuses. It would pass over the names that it lacks.
    misfit = "down_proj"
    quantize_x = True
    down_codes: torch.Tensor
    down_scales: torch.Tensor

    def __init__(
        self,
        gate_up: torch.Tensor,
        gate_up_scale: torch.Tensor,
        down: torch.Tensor,
        down_scale: torch.Tensor,
        *,
        activation: str = "silu",
        dtype: torch.dtype = torch.bfloat16,
        quantize_x: bool = True,
    ) -> None:
        check_tensors(" ".join(self.stored), (gate_up, gate_up_scale, down, down_scale))
        gate_up, down = (each.squeeze(0) if each.dim() == 4 else each for each in (gate_up, down))
        tensors = gate_up, gate_up_scale, down, down_scale
        check_together("FP8Experts", tensors)
        check_matrices(gate_up, down)
        if not gate_up.dtype == down.dtype == torch.float8_e4m3fn:
            raise InputError(f"gate_up and down must be float8_e4m3fn, not {gate_up.dtype} and {down.dtype}")
        mode = scale_mode_of(gate_up, down, gate_up_scale, down_scale)
        scales, down_scales = (
            scale.float().reshape(len(codes), *grid_shape(mode, (codes.shape[1], codes.shape[2])))
            for codes, scale in (tensors[:2], tensors[2:])
        )
        super().__init__(dtype, codes=gate_up, scales=scales, down_codes=down, down_scales=down_scales)
        self._mode, self.activation, self.quantize_x = mode, activation, quantize_x

    @classmethod
    def quantize(cls, gate_up: torch.Tensor, down: torch.Tensor) -> "FP8Experts":
        """With a scale for each row."""
        first, second = (stacked(map(FP8Linear.quantize, each), len(each), 1) for each in (gate_up, down))
        return cls(*first, *second, dtype=down.dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
        """gate_up (E, 2I, H) and down (E, H, I)."""
        return tuple(
            torch.stack(
                [
                    decoded(*each, self._mode, slice(0, codes.shape[1])).to(dtype)
                    for each in zip(codes, scales, strict=True)
                ]
            )
            for codes, scales in ((self.codes, self.scales), (self.down_codes, self.down_scales))
        )

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x = (
            hidden_states
            if hidden_states.dtype in HALVES or not hidden_states.is_cuda
            else hidden_states.bfloat16()
        )
        tensors = x, self.codes, self.down_codes, top_k_index, top_k_weights, self.scales, self.down_scales
        return DISPATCHER.dispatch(EXPERTS, (self.activation,), tensors, None).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return "experts={}, hidden={}, intermediate={}".format(*self.down_codes.shape)

    def take_place_of(self, layer: Any) -> None:
        """`layer` is transformers', and gives its activation."""
        self.activation, self.dtype = str(gate_of(layer)), layer.down_proj.dtype
        self._take_over(layer)

    def _standard(self) -> tuple[torch.Tensor, ...]:
        return self.codes[None], self.scales, self.down_codes[None], self.down_scales

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + self.misfit] = self.scales.new_empty(0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if (key := prefix + self.misfit) in state_dict and not state_dict[key].numel():
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _sizes(self) -> tuple[object, object]:
        return tuple(self.codes.shape), (tuple(self.scales.shape), tuple(self.down_scales.shape))


def stacked(matrices: Iterable[FP8Linear], experts: int, parts: int) -> Stack:
    """Each expert has so many matrices, one above the other. A single scale becomes one for each row."""
    stack = list[torch.Tensor]()
    for index, each in enumerate(matrices):
        own = each.codes, each.scales.expand(len(each.codes), 1) if not each.scales.dim() else each.scales
        stack = stack or [tensor.new_empty(experts * parts, *tensor.shape) for tensor in own]
        if [tensor.shape for tensor in own] != [whole.shape[1:] for whole in stack]:
            raise InputError("its experts' weights or scales differ in shape")
        for whole, tensor in zip(stack, own, strict=True):
            whole[index] = tensor
    codes, scales = (whole.view(experts, -1, whole.shape[-1]) for whole in stack)
    return codes, scales
