"""Inductor's private names. Importing them takes seconds more than Dynamo's."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import fwd_only

__all__ = ["CustomGraphPass", "compile_fx", "config", "select_decomp_table"]


@cache
def source_hash() -> bytes:
    """A hash of this package's Python files, for the keys of compile caches."""
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[2].rglob("*.py")))))


def config_patches(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """The Inductor settings that `torch.compile` derives from its `mode` and `options`."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def traced(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """The function's graph on a graph's fake tensors, decomposed as that graph is."""
    fake_mode: Any = detect_fake_mode(values)
    with fake_mode:
        return fwd_only(function, values, run_functional_passes=False).graph


def functionalized(operator: Any, *arguments: Any) -> Any:
    """Returns an operator's result and what it writes, as new tensors that Inductor later puts in place."""
    names = (each.name for each in operator._schema.arguments)
    return auto_functionalized(operator, **dict(zip(names, arguments, strict=True)))
