"""The operations' test data and reference, which are made from those of their single products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.formats.spec import TORCH_DTYPES, Spec, zeros_in_order
from lt_tuner.kernels.skinny.schedule import SEARCHED_EPS
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.ops.call import Request
from lt_tuner.ops.fused.call import FUSED_LINEAR, RMSNorm, request
from lt_tuner.ops.fused.many_rows import ManyRowsSolver
from lt_tuner.ops.fused.operands import joined, normalised, of_single, operand_specs, results_in, singles_of
from lt_tuner.ops.fused.solvers import solvers_for
from lt_tuner.ops.product import ProductOperation, combined
from lt_tuner.ops.product_data import Block, Data
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import fusion_of, suits_cublaslt
from lt_tuner.solvers.base import Operands

# On multiples of 128 every activation is ReLU to the last bit. The second keeps the result within fp16.
_EXACT_GAINS = (256, 2**-9)
_NORM_ERROR = 3  # in epsilons, where the two roundings differ by 0.3 in the root mean square
_GATED_ERROR = 8  # each product's error is multiplied by the other product


class FusedProduct(Operation):
    functions = (FUSED_LINEAR,)  # one call serves every format

    def __init__(self, name: str, singles: Sequence[ProductOperation]) -> None:
        self.name, self._singles = name, {each.name: each for each in singles}
        super().__init__([*solvers_for(self._singles), ManyRowsSolver()])

    def _parts(self, problem: Problem) -> list[tuple[int, ProductOperation, Problem]]:
        return [(index, self._singles[each.op], each) for index, each in enumerate(singles_of(problem))]

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return operand_specs(self._singles, problem)

    def output_spec(self, problem: Problem) -> Spec:
        return Spec.dense((1, problem.m, sum(fusion_of(problem).results)), TORCH_DTYPES[problem.dtype])

    def zeros(self, problem: Problem, device: torch.device) -> Operands:
        if not _may_be_a_batch(problem):
            return super().zeros(problem, device)
        return zeros_in_order(self.operand_specs(problem), 1, device)[0]

    def first_rows(self, problem: Problem, out: torch.Tensor, m: int) -> torch.Tensor:
        results = results_in(out, [problem.m], fusion_of(problem).results)
        return torch.cat([each[:m].flatten() for each in results]).view(1, m, -1)

    def rotated(self, problem: Problem) -> Sequence[str]:
        return list(joined([dict.fromkeys(op.rotated(each)) for _, op, each in self._parts(problem)]))

    def flop(self, problem: Problem) -> int:
        return sum(op.flop(each) for _, op, each in self._parts(problem))

    def arithmetic(self, problem: Problem) -> str | None:
        _, op, first = self._parts(problem)[0]
        return op.arithmetic(first)

    def gates(self, problem: Problem) -> list[Gate]:
        fusion, narrowest = fusion_of(problem), min(singles_of(problem), key=lambda each: each.n)
        op = self._singles[narrowest.op]
        *whole, random = op.gate_data(narrowest)
        # The reference rounds the normalised x, and a kernel may round it before the gain instead.
        atol = random.atol + fusion.norm * _NORM_ERROR * torch.finfo(TORCH_DTYPES[problem.dtype]).eps
        if fusion.glu:  # the product of two large sums is not exact in fp32
            whole = op.gate_data(replace(narrowest, out_dtype="bf16"))[:1]
            atol *= _GATED_ERROR
        gates = [
            Gate(data.name, partial(self._fill, problem, data, False), data.rtol, data.atol)
            for data in (*whole, replace(random, atol=atol))
        ]
        if _may_be_a_batch(problem):
            gates.insert(1, Gate("reversed", partial(self._fill, problem, whole[0], True)))
        return gates

    def _fill(
        self, problem: Problem, data: Data, reverse: bool, operands: Operands, generator: torch.Generator
    ) -> None:
        fusion, rows = (
            fusion_of(problem),
            partial(Block, slice(0, 1), slice(0, problem.m), generator=generator),
        )
        if _may_be_a_batch(problem):
            _order_weights(fusion.widths, operands, reverse)
        for index, op, single in self._parts(problem):
            op.fill(single, data, own := of_single(operands, index), generator)
            if fusion.addend:
                own["addend"].copy_(data.draw_bias(rows(slice(0, single.n))))
            if fusion.glu and data.whole:
                for each in (
                    op.factors_of_b(own),
                    *(own[name] for name in ("bias", "addend") if name in own),
                ):
                    each.mul_(_EXACT_GAINS[index])
        if fusion.norm:
            # From 8 up, a mean square hides the epsilon in fp32, so that the norm's gain is exact.
            gains = 2 ** rows(slice(0, 1)).integers(3, 9)
            _move_into_norm(operands["a"], operands["norm"], data, gains, generator)
        if fusion.residual:
            operands["residual"].copy_(data.draw_bias(rows(slice(0, fusion.results[0]))))

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        x = operands["a"]
        if "norm" in operands:
            x = normalised(x.double(), operands["norm"].double(), SEARCHED_EPS, 0).to(x.dtype)
        products = [x.new_empty((1, problem.m, each.n), dtype=torch.float64) for each in singles_of(problem)]
        for index, op, single in self._parts(problem):
            own = {**of_single(operands, index), "a": x}
            op.reference(single, own, products[index])
            products[index] += own.get("addend", 0)
        _store(problem, products, operands, out)

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        x, fusion = operands["a"], fusion_of(problem)
        if fusion.norm:
            x = normalised(x, operands["norm"], SEARCHED_EPS, 0)
        in_place = not (fusion.glu or fusion.residual)
        if in_place:
            products = results_in(out, (1, problem.m), fusion.results)
        else:
            products = [x.new_empty((1, problem.m, width)) for width in fusion.widths]
        for index, op, single in self._parts(problem):
            own = {**of_single(operands, index), "a": x}
            addend = own.pop("addend", None)
            op.through_torch(single, own, products[index])
            if addend is not None:
                products[index] += addend
        return out if in_place else out.copy_(combined(products, fusion.glu, operands.get("residual")))

    def example(self, problem: Problem, operands: Operands) -> Request:
        own = [of_single(operands, at) for at, *_ in self._parts(problem)]
        addends = [each.pop("addend", None) for each in own]
        singles = [op.example(each, own[at]) for at, op, each in self._parts(problem)]
        norm = RMSNorm(operands["norm"], SEARCHED_EPS) if "norm" in operands else None
        *addends, residual = (
            None if each is None else each.view(*singles[0][2][0].shape[:-1], -1)
            for each in (*addends, operands.get("residual"))
        )
        return request(singles, norm, fusion_of(problem).glu, residual, addends)


def _may_be_a_batch(problem: Problem) -> bool:
    """Whether a plan may join weights by their addresses, which the gates must then vary."""
    widths = fusion_of(problem).widths
    return suits_cublaslt(problem) and len(set(widths)) < len(widths)


def _order_weights(widths: Sequence[int], operands: Operands, reverse: bool) -> None:
    """Swaps the memory of weights of one size, so that their addresses rise or else fall."""
    for width in set(widths):
        alike = [of_single(operands, at)["b"] for at, each in enumerate(widths) if each == width]
        places = sorted((each.detach() for each in alike), key=torch.Tensor.data_ptr, reverse=reverse)
        for weight, place in zip(alike, places, strict=True):
            weight.data = place


def _move_into_norm(
    x: torch.Tensor, weight: torch.Tensor, data: Data, gains: torch.Tensor, generator: torch.Generator
) -> None:
    """Makes the normalised x like the data's own, while each row has another size."""
    if data.whole:  # rows of one magnitude normalise to signs exactly
        weight.copy_(x[0, 0].abs())
        x.copy_(torch.where(x < 0, -gains, gains))
    else:
        size = x.float().square().mean().sqrt()
        weight.uniform_(0.5, 1.25, generator=generator).mul_(size)
        x.copy_(x / size * gains)


def _store(problem: Problem, products: Sequence[torch.Tensor], operands: Operands, out: torch.Tensor) -> None:
    fusion = fusion_of(problem)
    if len(fusion.results) == 1:
        products = [combined(products, fusion.glu, operands.get("residual"))]
    for result, product in zip(results_in(out, (1, problem.m), fusion.results), products, strict=True):
        result.copy_(product)
