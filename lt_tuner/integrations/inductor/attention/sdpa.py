"""Keeps `scaled_dot_product_attention` on a few tokens in one piece until the fusion pass has seen it.

Otherwise torch would by then have chosen a kernel, and converted and padded the mask for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from lt_tuner.adapters.pytorch import autocast_off, never_compiled
from lt_tuner.adapters.pytorch.dynamo import FakeTensor, statically_known_true, traced_value
from lt_tuner.problems.attention import MOST_NEW_TOKENS

_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}


def in_torch(*tensors: Any, options: Sequence[Any]) -> torch.Tensor:
    with autocast_off(tensors[0].device.type):
        settings = {"scale": options[0], "enable_gqa": options[1]}
        return F.scaled_dot_product_attention(*tensors, **settings)


def folded(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *masks: torch.Tensor, options: Sequence[Any]
) -> torch.Tensor:
    """Attends with a key head's query heads as rows of one."""
    rows = (*keys.shape[:2], q.shape[1] // keys.shape[1] * q.shape[2])
    masks = tuple(each.expand(*q.shape[:3], keys.shape[2]).reshape(*rows, keys.shape[2]) for each in masks)
    result = in_torch(q.reshape(*rows, q.shape[3]), keys, values, *masks, options=(options[0], False))
    return result.reshape(*q.shape[:3], values.shape[3])


def _run(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: Any, *options: Any) -> torch.Tensor:
    return in_torch(q, keys, values, mask, options=options)


_library = torch.library.Library("lt_tuner", "FRAGMENT")
_library.define("sdpa(Tensor q, Tensor keys, Tensor values, Tensor? mask, float? scale, bool gqa) -> Tensor")
_library.impl("sdpa", never_compiled(_run), "CompositeExplicitAutograd")
torch.library.register_fake("lt_tuner::sdpa", _run, lib=_library)
MARKED = torch.ops.lt_tuner.sdpa.default


def mark(module: GraphModule) -> None:
    """Rewrites a graph of Dynamo's, unless the program has chosen torch's kernel itself."""
    nodes = list(module.graph.nodes)
    if any("sdpa_kernel" in str(node.target) for node in nodes):
        return
    for node in nodes:
        if node.target is F.scaled_dot_product_attention:
            names = ("query", "key", "value", *_DEFAULTS)
            given = {**_DEFAULTS, **dict(zip(names, node.args, strict=False)), **node.kwargs}
            *tensors, dropout, is_causal, scale, gqa = (given[name] for name in names)
            if (
                _number(dropout) == 0
                and is_causal is False
                and isinstance(gqa, bool)
                and _is_a_decode_step(node, *tensors)
            ):
                with_scale = scale is None or (scale := _number(scale)) is not None
                if with_scale:
                    node.target, node.args, node.kwargs = MARKED, (*tensors, scale, gqa), {}
    module.recompile()


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _number(given: Any) -> float | None:
    """Returns the value of a number, with a guard if `dynamic=True` has made it symbolic."""
    value = _example(given)
    is_known = isinstance(value, int | float) or (
        isinstance(value, torch.SymFloat) and traced_value(value) is not None
    )
    return float(value) if is_known else None


def _is_a_decode_step(*nodes: Any) -> bool:
    result, q, keys, values, mask = map(_example, nodes)
    return (
        all(
            type(each) is FakeTensor and each.dim() == 4 and each.dtype == result.dtype
            for each in (q, keys, values)
        )
        and (mask is None or (type(mask) is FakeTensor and mask.dtype in (torch.bool, q.dtype)))
        and all(statically_known_true(each.shape[0] == q.shape[0]) for each in (keys, values))
        and statically_known_true(q.shape[2] <= MOST_NEW_TOKENS)
    )
