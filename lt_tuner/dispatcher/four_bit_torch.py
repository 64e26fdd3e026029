"""The 4-bit products in plain torch, for CPU tensors and for calls that need gradients."""

from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from lt_tuner.cuda import torch_state
from lt_tuner.dispatcher.call import Tensors
from lt_tuner.dispatcher.four_bit_arguments import in_shapes_of
from lt_tuner.formats import four_bit
from lt_tuner.formats.dtypes import TORCH_DTYPES
from lt_tuner.ops.blocks import slices
from lt_tuner.ops.four_bit import combine
from lt_tuner.problems import Problem
from lt_tuner.problems.four_bit import Places

_WEIGHTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class TorchProduct:
    problem: Problem
    shape: tuple[int, ...]
    alphas: tuple[float | None, ...]  # None for each that is among the tensors

    def arrange(self, *tensors: torch.Tensor) -> Tensors:
        return in_shapes_of(four_bit.operand_specs(self.problem), tensors)

    def compute(self, *tensors: torch.Tensor) -> torch.Tensor:
        problem, operands = self.problem, self.arrange(*tensors)
        # Autograd would otherwise keep every decoded weight until the backward pass.
        decodes_twice = torch_state.needs_grad(tensors) and not torch_state.is_observed()
        step = max(1, _WEIGHTS_AT_ONCE // max(1, problem.batch * problem.k))
        with torch_state.autocast_off(tensors[0].device.type):
            x = self._decoded(operands, 0, slice(0, problem.m))
            columns = [
                checkpoint(self._columns, x, operands, rows, use_reentrant=False, preserve_rng_state=False)
                if decodes_twice
                else self._columns(x, operands, rows)
                for rows in slices(problem.n, step) or [slice(0, 0)]
            ]
            return torch.cat(columns, -1).view(self.shape)

    def _columns(self, x: torch.Tensor, operands: Tensors, rows: slice) -> torch.Tensor:
        places, dtype = Places.of(self.problem), TORCH_DTYPES[self.problem.out_dtype]
        given = iter(operands[places.alphas.start :])
        return combine(
            [x @ self._decoded(operands, place, rows).mT for place in places.weights],
            [next(given).float() if alpha is None else alpha for alpha in self.alphas],
            operands[places.bias][rows].to(dtype) if places.bias else None,
        ).to(dtype)

    def _decoded(self, operands: Tensors, place: int, rows: slice) -> torch.Tensor:
        batch, k = self.problem.batch, self.problem.k
        shape = (batch, rows.stop - rows.start, k)
        if 0 in shape and place in Places.of(self.problem).scales:
            return operands[place].new_zeros(shape, dtype=torch.float32)
        return four_bit.decode(
            self.problem, operands, place, (slice(0, batch), rows, slice(0, k)), torch.float32
        )
