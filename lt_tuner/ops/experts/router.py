"""A router's tail as one launch of choose_experts.cu. It has no config, and so is not searched."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from lt_tuner.adapters.pytorch import current_stream
from lt_tuner.cuda.driver import bind_context
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.formats.spec import DTYPE_NAMES
from lt_tuner.problems.problem import ceil_div

SCORINGS = ("none", "softmax", "sigmoid")
MOST_EXPERTS, MOST_TOP_K = 1024, 32
_THREADS = 128


class Tail(NamedTuple):
    """What becomes of a router's logits, in order."""

    scoring: str
    score_dtype: torch.dtype
    top_k: int
    softmax: bool  # of the chosen scores
    eps: float | None  # added to their sum, if they are divided by it
    scale: float
    dtype: torch.dtype


def choose_experts(
    logits: torch.Tensor, bias: torch.Tensor | None, tail: Tail
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's ids and weights. An fp32 `bias` is added to the scores for the choice alone."""
    if not (logits.is_cuda and len(logits)):
        return in_torch(logits, bias, tail)
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    ids, weights = (
        logits.new_empty(len(logits), tail.top_k, dtype=each) for each in (torch.int64, tail.dtype)
    )
    with torch.cuda.device(index := logits.device.index):
        bind_context(index)
        launch = _launcher(logits.device, *logits.shape, logits.dtype, bias is not None, tail)
        launch(
            current_stream(index),
            ids.data_ptr(),
            weights.data_ptr(),
            logits.data_ptr(),
            0 if bias is None else bias.data_ptr(),
        )
    return ids, weights


def in_torch(
    logits: torch.Tensor, bias: torch.Tensor | None, tail: Tail
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = logits.float()
    scores = (
        wide.softmax(-1)
        if tail.scoring == "softmax"
        else wide.sigmoid()
        if tail.scoring == "sigmoid"
        else wide
    )
    scores = scores.to(tail.score_dtype)
    ids = (scores if bias is None else scores + bias).topk(tail.top_k).indices
    weights = scores.gather(-1, ids).float()
    weights = weights.softmax(-1) if tail.softmax else weights
    weights = weights if tail.eps is None else weights / (weights.sum(-1, keepdim=True) + tail.eps)
    return ids, (weights * tail.scale).to(tail.dtype)


def kernel(tokens: int, experts: int, dtype: torch.dtype, has_bias: bool, tail: Tail) -> Kernel:
    return Kernel(
        Variant.of(
            "choose_experts",
            THREADS=_THREADS,
            EXPERTS=experts,
            TOP=tail.top_k,
            LOGIT=DTYPE_NAMES[dtype],
            SCORE=DTYPE_NAMES[tail.score_dtype],
            WEIGHT=DTYPE_NAMES[tail.dtype],
            SCORING=SCORINGS.index(tail.scoring),
            BIASED=has_bias,
            SOFTMAX=tail.softmax,
            NORMALISE=tail.eps is not None,
        ),
        blocks=ceil_div(32 * tokens, _THREADS),
        threads=_THREADS,
        constants={"tokens": tokens, "eps": tail.eps or 0.0, "scale": tail.scale},
    )


@lru_cache(maxsize=1024)
def _launcher(
    device: torch.device, tokens: int, experts: int, dtype: torch.dtype, has_bias: bool, tail: Tail
) -> Callable[..., None]:
    return kernel(tokens, experts, dtype, has_bias, tail).launcher(device, "ids", "weights", "logits", "bias")
