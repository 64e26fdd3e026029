"""Finds out whether torch drops the end of K on a call, by making that call on data that shows it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial

import torch

from lt_tuner.cuda import faults
from lt_tuner.cuda.aside import aside
from lt_tuner.cuda.device import card
from lt_tuner.cuda.library import torchs_cublaslt
from lt_tuner.errors import NoGpuError
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.call import Call, Tensors
from lt_tuner.problems import Problem

_NONZERO_BYTE = 0x7E  # as two FP4 values, and as an e4m3 or e8m0 scale
_DIFFERENTIABLE = ("fp16", "bf16", "tf32")


@cache
def torch_has_the_fault(capability: tuple[int, int] | None = None) -> bool:
    try:
        return faults.END_OF_K.applies(torchs_cublaslt().version, capability)
    except NoGpuError:
        return True  # a library whose version is unknown is not trusted


def is_exposed(device: torch.device) -> bool:
    """Whether torch's products on that device can have the bug at all."""
    return device.type == "cuda" and torch_has_the_fault(card(device.index).capability)


def is_suspect(problem: Problem, device: torch.device) -> bool:
    return is_exposed(device) and faults.may_drop_end_of_k(problem, card(device.index).sm_count)


def product_is_suspect(call: Call, device: torch.device) -> bool:
    return any(is_suspect(each, device) for each in _library_problems(call))


def gradients_are_suspect(call: Call, device: torch.device) -> bool:
    """Whether the backward pass, whose products sum along N and along M, may meet the bug."""
    return any(
        is_suspect(replace(each, m=m, n=n, k=k), device)
        for each in _library_problems(call)
        if each.dtype in _DIFFERENTIABLE
        for m, n, k in ((each.m, each.k, each.n), (each.n, each.k, each.m))
    )


def _library_problems(call: Call) -> list[Problem]:
    """Lists the problems that torch may give cuBLASLt for this call, with or without autocast."""
    if not (call.asks_cublas and (problem := call.problem)):
        return []
    return [replace(problem, dtype=each) for each in {problem.dtype, *["fp16"] * call.follows_autocast}]


class Probe:
    """Repeats a call on test data, with its own entry point and strides, which decide torch's algorithm."""

    def __init__(self, call: Call, tensors: Tensors) -> None:
        self._call, self._device = call, tensors[0].device
        self._specs = [Spec(tuple(each.shape), each.stride(), each.dtype) for each in tensors]
        if not (first := self._specs[0]).strides[-1]:  # it has no last column to itself, and torch copies it
            self._specs[0] = Spec.dense(first.shape, first.dtype)

    def finds_fault(self, autocast: torch.dtype | None, in_backward: bool = False) -> bool:
        """Whether torch loses terms of the product, or else of its gradients. It waits for the device."""
        return aside(self._device, partial(self._finds_fault, autocast, in_backward))

    def _finds_fault(self, autocast: torch.dtype | None, in_backward: bool) -> bool:
        memory = [_ones(spec, self._device) for spec in self._specs]
        tensors = [
            each.as_strided(spec.shape, spec.strides) for each, spec in zip(memory, self._specs, strict=True)
        ]
        casting = torch.autocast(self._device.type, autocast) if autocast else nullcontext()
        if in_backward:
            return self._loses_gradients(tensors, casting)
        found = []
        with casting:
            for way in (self._call.through_torch, *([] if autocast else self._other_ways())):
                memory[0].view(torch.uint8).zero_()
                without = way(*tensors)
                _fill(tensors[0][..., -1:])
                found.append((way(*tensors) == without).any())
        return bool(torch.stack(found).any())

    def _loses_gradients(self, tensors: Tensors, casting: AbstractContextManager[object]) -> bool:
        """Whether the result's last column misses a's gradient anywhere, or its last row b's."""
        problem, (a, b) = self._call.problem, (each.requires_grad_() for each in tensors[:2])
        assert problem is not None
        with casting:
            result = self._call.through_torch(*tensors)
        whole = []
        for factor, dim in ((a, 2), (b, 1)):
            gradient = result.new_zeros(result.shape)
            gradient.view(problem.batch, problem.m, problem.n).select(dim, -1).fill_(1)
            for each in (gradient, *([gradient.mT.contiguous().mT] if gradient.dim() > 1 else [])):
                with torch.autograd.set_multithreading_enabled(False):  # no other may work beside a capture
                    whole.append(torch.autograd.grad(result, factor, each, retain_graph=True)[0].all())
        return not torch.stack(whole).all()

    def _other_ways(self) -> list[Callable[..., torch.Tensor]]:
        call = self._call
        if call.ready:
            return [self._into] if call.through_torch_into else []
        # torch folds a batch of views into one matrix only where a gradient is wanted.
        return [self._with_grad] if call.follows_autocast else []

    def _into(self, *tensors: torch.Tensor) -> torch.Tensor:
        assert self._call.through_torch_into is not None
        out = tensors[0].new_empty(self._call.shape, dtype=self._call.dtype)
        self._call.through_torch_into(out, *tensors)
        return out

    def _with_grad(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._call.through_torch(*(each.detach().requires_grad_() for each in tensors))


def _ones(spec: Spec, device: torch.device) -> torch.Tensor:
    last = sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    return _fill(torch.empty(last + 1, dtype=spec.dtype, device=device))


def _fill(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        tensor.view(torch.uint8).fill_(_NONZERO_BYTE)
        return tensor
    return tensor.fill_(1)
