"""Serves vLLM's 16-bit and FP8 layers. Both sides read the same weights, so either may take any call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lt_tuner import dispatcher
from lt_tuner.adapters import pytorch, vllm
from lt_tuner.dispatcher import end_of_k
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError
from lt_tuner.formats.spec import DTYPE_NAMES, HALVES
from lt_tuner.formats.weight import FP8Weight
from lt_tuner.integrations.vllm import verdict
from lt_tuner.integrations.vllm.graph import EITHER
from lt_tuner.integrations.vllm.verdict import Engine, Left, Taken
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS
from lt_tuner.problems.problem import problem_of

_MOST_FP8_TOKENS = 64  # beyond it vLLM gains more from FP8's tensor cores than it pays to round x
_PROBED_ROWS = 256


@dataclass(frozen=True)
class _Apply:
    """Takes the place of a `quant_method`'s `apply`."""

    stock: Callable[..., torch.Tensor]
    dtype: torch.dtype
    most_tokens: int | None
    has_pass: bool

    def __call__(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        # x is no tensor where vLLM has rounded it in the launch before.
        if not isinstance(x, torch.Tensor) or x.dtype != self.dtype:
            return self.stock(layer, x, bias)
        if self.most_tokens is not None and torch.compiler.is_compiling():
            # One trace serves every batch size, so it holds both ways for the pass to choose from.
            theirs, tensors = self.stock(layer, x, bias), [x, *_weights_of(layer)]
            tensors += [] if bias is None else [bias]
            return EITHER(theirs, tensors, self.most_tokens) if self.has_pass else theirs
        if self.most_tokens is not None and x.numel() > self.most_tokens * x.shape[-1]:
            return self.stock(layer, x, bias)
        weight, *scale = _weights_of(layer)
        return dispatcher.linear(x, FP8Weight(weight, scale[0], quantize_x=False) if scale else weight, bias)


def take(layer: Any, engine: Engine) -> Taken | Left:
    is_head = isinstance(layer, vllm.VocabParallelEmbedding)
    method, weight = layer.quant_method, getattr(layer, "weight", None)
    if not isinstance(weight, torch.Tensor) or weight.dim() != 2:
        return verdict.no_kernel_for(layer)
    stock = method.apply.stock if isinstance(method.apply, _Apply) else method.apply
    most: int | Left | None
    if weight.dtype == torch.float8_e4m3fn:
        name, dtype, most = "FP8", engine.config.model_config.dtype, _fp8_tokens(layer, stock, engine)
    elif type(method) in vllm.UNQUANTIZED_METHODS:
        name, dtype = DTYPE_NAMES.get(weight.dtype, ""), weight.dtype
        most = _dense_tokens(layer, engine, is_head)
    else:
        return verdict.no_kernel_for(layer)
    if isinstance(most, Left):
        return most
    pytorch.PLAIN_TYPES.update(map(type, layer.parameters(recurse=False)))
    method.apply = _Apply(stock, dtype, most, engine.fuses)
    kind = f"{'batch-invariant ' * engine.is_invariant}{name} {'head' if is_head else 'layer'}"
    return Taken(kind, most, 0 if is_head else weight.nbytes)


def _weights_of(layer: Any) -> list[torch.Tensor]:
    """The layer's weight as (N, K), and any scale. They are read afresh, since vLLM may replace them."""
    weight: torch.Tensor = layer.weight
    if weight.dtype != torch.float8_e4m3fn:
        return [weight]
    scale = getattr(layer, "weight_scale_inv", None)
    return [weight if weight.stride(1) == 1 else weight.t(), layer.weight_scale if scale is None else scale]


def _dense_tokens(layer: Any, engine: Engine, is_head: bool) -> int | Left | None:
    """Returns the most tokens that the dispatcher is to take, or None for any number."""
    if layer.weight.dtype not in HALVES or not layer.weight.is_contiguous() or not layer.weight.numel():
        return Left("their weights are not dense fp16 or bf16")
    # Of the shards along K, only the first adds the bias.
    skips_bias = getattr(layer, "skip_bias_add", False) or (
        hasattr(layer, "reduce_results") and layer.tp_rank
    )
    epilogue = "none" if skips_bias or getattr(layer, "bias", None) is None else "bias"
    problem = problem_of(
        "matmul", (1, *layer.weight.shape), DTYPE_NAMES[layer.weight.dtype], "nt", epilogue=epilogue
    )
    if engine.is_invariant:
        is_tuned = DISPATCHER.keeps_invariant(problem.between(1, engine.most_tokens), engine.device)
        return None if is_tuned else Left(verdict.NOT_INVARIANT)
    if is_head:  # it is in no graph, and pays for the dispatcher once in a step
        rows = range(1, min(engine.config.scheduler_config.max_num_seqs, MOST_SKINNY_TOKENS) + 1)
        DISPATCHER.compile_ahead(map(problem.at, rows), engine.device)
    if is_head or end_of_k.is_suspect(problem, engine.device):  # on which cuBLASLt may be wrong
        return None
    return MOST_SKINNY_TOKENS if engine.is_hopper else Left(verdict.UNMEASURED)


def _fp8_tokens(layer: Any, stock: Callable[..., torch.Tensor], engine: Engine) -> int | Left:
    if engine.objection:
        return Left(engine.objection)
    try:
        codes, scales = _weights_of(layer)
        weight = FP8Weight(codes, scales)
        weight.kind.check(weight.codes, weight.scales, "plain")
    except (AttributeError, InputError):
        return verdict.no_kernel_for(layer)
    (n, k), dtype = weight.shape, engine.config.model_config.dtype
    input_scale = getattr(layer, "input_scale", None)
    if dtype not in HALVES or k != getattr(layer, "input_size_per_partition", k):
        return verdict.no_kernel_for(layer)
    # Any of vLLM's ways to round x keeps these values.
    x = (verdict.signs(2, k, weight.codes) * (1 if input_scale is None else 64 * input_scale.max())).to(dtype)
    rows, theirs = torch.linspace(0, n - 1, _PROBED_ROWS, device=x.device).long(), stock(layer, x, None)
    if theirs.shape[-1] == n and verdict.agree(theirs[:, rows], x.float() @ weight.rows(rows).T):
        return _MOST_FP8_TOKENS
    return Left("vLLM pads, reorders or transforms their FP8 weights")
