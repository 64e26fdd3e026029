"""A layer of experts whose weights stay quantised."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from lt_tuner.dispatcher import experts
from lt_tuner.errors import InputError
from lt_tuner.formats.spec import HALVES
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.nn.experts import glu_of
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.problems.scale_modes import grid_shapes


class QuantizedExperts(QuantizedModule):
    """`dispatcher.experts` as a layer, which is called as transformers' layers of experts are."""

    __module__ = "lt_tuner"
    # Not transformers' names, which it would split by expert when it saves them.
    prefixes = {"gate_up": "", "down": "down_"}  # noqa: RUF012
    replaced, dimensions = ("gate_up_proj", "down_proj"), 3

    def __init__(
        self,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        activation: str = "silu",
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__([gate_up, down], dtype)
        self.activation, (count, hidden, inner) = activation, down.shape
        if gate_up.format != down.format or gate_up.shape != (count, 2 * inner, hidden):
            raise InputError(
                f"gate_up must be (E, 2I, H) and down (E, H, I), in one format, not {gate_up} and {down}"
            )
        modes, stacks = down.kind.spec.scale_modes, self.quantized_weights
        if modes[1:] and not any(all(_has_scales_of(mode, each) for each in stacks) for mode in modes):
            shapes = " and ".join(str(tuple(each.scales.shape)) for each in stacks)
            raise InputError(f"gate_up and down take scales of one kind, not {shapes}")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
        """Decodes the weights to gate_up (E, 2I, H) and down (E, H, I)."""
        return tuple(each.dequantize(dtype) for each in self.quantized_weights)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        is_taken = hidden_states.dtype in HALVES or not hidden_states.is_cuda
        x = hidden_states if is_taken else hidden_states.bfloat16()
        gate_up, down = self._operand(), self._operand("down_")
        result = experts(x, gate_up, down, top_k_index, top_k_weights, activation=self.activation)
        return result if is_taken else result.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        down = self._operand("down_")
        return "experts={}, hidden={}, intermediate={}, format={}".format(*down.shape, down.kind)

    def take_place_of(self, layer: nn.Module) -> None:
        self.activation = str(glu_of(layer))
        super().take_place_of(layer)


def _has_scales_of(mode: str, stack: QuantizedWeight) -> bool:
    count, n, k = stack.shape
    return stack.scales.shape == (count, *grid_shapes(mode, (1, n, k))[1])


def stacked(matrices: Iterable[Sequence[torch.Tensor]], count: int) -> list[torch.Tensor]:
    """Stacks the standard tensors of so many matrices, and holds only one of them at a time."""
    stacks = list[torch.Tensor]()
    for index, tensors in enumerate(matrices):
        stacks = stacks or [each.new_empty(count, *each.shape) for each in tensors]
        if [each.shape for each in tensors] != [each.shape[1:] for each in stacks]:
            raise InputError("its experts' weights or scales differ in shape")
        for stack, tensor in zip(stacks, tensors, strict=True):
            stack[index] = tensor
    return stacks
