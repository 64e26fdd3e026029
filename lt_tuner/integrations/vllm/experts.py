"""Serves vLLM's 16-bit experts, from vLLM's own weights and routing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner import dispatcher
from lt_tuner.adapters import pytorch, vllm
from lt_tuner.formats.spec import DTYPE_NAMES, HALVES
from lt_tuner.integrations.vllm import verdict
from lt_tuner.integrations.vllm.verdict import Engine, Left, Taken


@dataclass(frozen=True)
class _Apply:
    """Takes the place of a `quant_method`'s `apply`, which vLLM calls inside an operator of its own."""

    stock: Callable[..., torch.Tensor]

    def __call__(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        if topk_ids.dtype not in (torch.int32, torch.int64):
            return self.stock(layer, x, topk_weights, topk_ids, **shared)
        return dispatcher.experts(x, layer.w13_weight, layer.w2_weight, topk_ids, topk_weights)


def take(layer: Any, engine: Engine) -> Taken | Left:
    method, parallel = layer.quant_method, layer.moe_config.moe_parallel_config
    if type(method) is not vllm.UnquantizedFusedMoEMethod or layer.w13_weight.dtype not in HALVES:
        return verdict.no_kernel_for(layer)
    if engine.objection:
        return Left(engine.objection)
    if parallel.use_ep or parallel.dp_size > 1 or engine.config.lora_config:
        return Left("their experts have adapters, or lie on several GPUs")
    is_plain = (
        layer.activation.value == "silu" and layer.swiglu_limit is None and not layer.moe_config.has_bias
    )
    if method.is_monolithic or layer.apply_router_weight_on_input or not is_plain or not _agrees(layer):
        return Left("their experts are not plain SwiGLU in a checkpoint's layout")
    pytorch.PLAIN_TYPES.update(map(type, layer.parameters(recurse=False)))
    method.apply = _Apply(method.apply)
    return Taken(f"{DTYPE_NAMES[layer.w13_weight.dtype]} MoE layer")


def _agrees(layer: Any) -> bool:
    """Whether vLLM's kernel computes what ours would. Some swap the gate and the up, or shuffle both."""
    gate_up, down, top = layer.w13_weight.data, layer.w2_weight.data, layer.top_k
    if gate_up.dim() != 3 or gate_up.shape[1:] != (2 * down.shape[2], down.shape[1]):
        return False
    x = verdict.signs(1, down.shape[1], down)
    # SiLU is linear near zero, where swapped halves would give the same.
    x = (x * 4 / (x @ gate_up[0].float().T).std()).to(down.dtype)
    ids = torch.arange(top, dtype=torch.int32, device=x.device)[None]
    ours = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in range(top):
        gate, up = (x.float() @ gate_up[expert].float().T).chunk(2, -1)
        ours += F.silu(gate) * up @ down[expert].float().T
    return verdict.agree(layer.quant_method.apply(layer, x, ours.new_ones(ids.shape), ids, None, None), ours)
