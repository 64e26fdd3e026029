"""A layer of experts whose weights stay quantised."""

import torch
from torch import nn

from lt_tuner.dispatcher import experts
from lt_tuner.dispatcher.mixtures import SWIGLU, check_stacks
from lt_tuner.errors import InputError
from lt_tuner.formats.spec import HALVES
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.nn.experts import BIASES, glu_of, swiglu_of, usual_form
from lt_tuner.nn.module import QuantizedModule


class QuantizedExperts(QuantizedModule):
    """`dispatcher.experts` as a layer, which is called as transformers' layers of experts are."""

    __module__ = "lt_tuner"
    # Not transformers' names, which it would split by expert when it saves them.
    prefixes = {2: {"gate_up": "", "down": "down_"}, 3: {"gate": "", "up": "up_", "down": "down_"}}  # noqa: RUF012
    replaced, dimensions = ("gate_up_proj", "down_proj"), 3
    swiglu = tuple(SWIGLU.values())

    def __init__(
        self,
        gate_up: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight],
        down: QuantizedWeight,
        *,
        activation: str = "silu",
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        swiglu_limit: float = SWIGLU["limit"],
        swiglu_alpha: float = SWIGLU["alpha"],
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        first = gate_up if isinstance(gate_up, tuple | list) and len(gate_up) == 2 else [gate_up]
        super().__init__([*first, down], dtype)  # type: ignore[list-item]
        check_stacks(self.quantized_weights)
        self.activation, self.swiglu = activation, (swiglu_limit, swiglu_alpha)
        for name, bias in zip(BIASES.values(), (gate_up_bias, down_bias), strict=True):
            if not isinstance(bias, torch.Tensor | None):
                raise InputError(f"{name} must be a tensor, not {type(bias).__name__}")
            if bias is not None:
                self.register_parameter(name, nn.Parameter(bias, requires_grad=False))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
        """Decodes the weights to gate_up (E, 2I, H) and down (E, H, I)."""
        *first, down = (each.dequantize(dtype) for each in self.quantized_weights)
        return torch.cat(first, 1) if first[1:] else first[0], down

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        is_taken = hidden_states.dtype in HALVES or not hidden_states.is_cuda
        gate, *up, down = [self._operand(prefix) for prefix in self._formats]
        result = experts(
            hidden_states if is_taken else hidden_states.bfloat16(),
            (gate, up[0]) if up else gate,
            down,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            gate_up_bias=self._parameters.get("gate_up_bias"),
            down_bias=self._parameters.get("down_bias"),
            swiglu_limit=self.swiglu[0],
            swiglu_alpha=self.swiglu[1],
        )
        return result if is_taken else result.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        stacks = self.quantized_weights
        formats = "+".join(dict.fromkeys(str(each.kind) for each in stacks))
        return "experts={}, hidden={}, intermediate={}, format={}".format(*stacks[-1].shape, formats)

    def take_place_of(self, layer: nn.Module) -> None:
        self.activation, self.swiglu = str(glu_of(layer)), swiglu_of(layer) or self.swiglu
        for theirs, ours in BIASES.items():
            if (bias := layer._parameters.get(theirs)) is not None:
                layer.register_parameter(
                    ours,
                    nn.Parameter(usual_form(layer, theirs, bias.detach()).contiguous(), bias.requires_grad),
                )
                delattr(layer, theirs)
        super().take_place_of(layer)
