"""A model's linear layers, experts and routers."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from inspect import signature
from typing import Any, NamedTuple

from lt_tuner.adapters.huggingface import is_experts
from lt_tuner.checkpoints.safetensors.scheme import Scheme
from lt_tuner.problems import Problem
from lt_tuner.workloads.findings import Findings

_ROWS = 7
_TOP_K_NAMES = ("top_k", "num_experts_per_tok", "top_k_experts")


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    layout: str
    has_bias: bool
    is_router: bool = False
    is_fp32: bool = False  # whatever the model's type, as some routers are
    experts: int = 0  # with which N and K are those of one expert's gate and up projections
    top_k: int = 0
    glu: str | None = None
    is_head: bool = False
    format: Scheme | None = None


def linear_layers(model: Any, findings: Findings) -> Iterator[Layer]:
    from torch import nn
    from transformers import Conv1D

    from lt_tuner.nn import experts, survey

    routers = survey.routers_in(modules := survey.layers_of(model))
    head = model.get_output_embeddings()
    for name, module in modules.items():
        if name in routers:
            yield from _router(name, module, findings)
        elif is_experts(module):
            top_k = _top_k(modules[name.rpartition(".")[0]], module.config)
            if reason := experts.other_formula(module) or ("" if top_k else "its config has no top_k"):
                findings.skip("layer", f"of experts left to transformers, since {reason}", example=name)
            else:
                count, n, k = experts.shape_of(module, "gate_up_proj")
                yield Layer(
                    name,
                    n,
                    k,
                    "nt",
                    bool(module.has_bias),
                    experts=count,
                    top_k=top_k,
                    glu=experts.glu_of(module),
                )
        elif isinstance(module, nn.Linear | Conv1D) and module.weight.dim() == 2:
            rows, columns = module.weight.shape
            sizes = (columns, rows, "nn") if isinstance(module, Conv1D) else (rows, columns, "nt")
            layer = Layer(name, *sizes, module.bias is not None, is_head=module is head)
            is_plain = type(module).forward in (nn.Linear.forward, Conv1D.forward)
            yield from [layer] if is_plain else _with_own_forward(layer, module, findings)
        elif not isinstance(module, nn.Embedding):
            for weight, values in module.named_parameters(prefix=name, recurse=False):
                if sum(size > 1 for size in values.shape) > 1:
                    findings.skip("weight", f"of {type(module).__name__}, no linear layer", example=weight)


def _with_own_forward(layer: Layer, module: Any, findings: Findings) -> Iterator[Layer]:
    products = _products(module, layer.k)
    if [(each.m, each.n, each.k, each.batch) for each in products] == [(_ROWS, layer.n, layer.k, 1)]:
        yield layer._replace(layout=products[0].layout, has_bias=products[0].has_bias)
    else:
        findings.skip("layer", f"of {type(module).__name__}, whose product is its own", example=layer.name)


def _router(name: str, module: Any, findings: Findings) -> Iterator[Layer]:
    # Only its own `forward` tells whether it adds a bias, and whether it widens its operands.
    products = _products(module, module.weight.shape[1])
    for each in products:
        yield Layer(name, each.n, each.k, each.layout, each.has_bias, True, each.dtype != "bf16")
    if not products:
        findings.skip("weight", f"of {type(module).__name__}, no linear layer", example=f"{name}.weight")


def _products(module: Any, k: int) -> list[Problem]:
    import torch

    from lt_tuner.integrations.torch.record import Recorder

    x = torch.empty(_ROWS, k, dtype=torch.bfloat16, device="meta")
    # The product comes first, and what follows may need more arguments or real values.
    with Recorder() as recorder, suppress(Exception):
        deepcopy(module).bfloat16()(x, *[None] * _other_arguments(module))
    return list(recorder.counts)


def _other_arguments(module: Any) -> int:
    _, *others = signature(module.forward).parameters.values()
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in others)


def _top_k(block: Any, config: Any) -> int:
    found = (
        getattr(owner, name, None) for owner in (*block.children(), block, config) for name in _TOP_K_NAMES
    )
    return next((each for each in found if type(each) is int), 0)
