"""Inductor's private names. Importing them takes seconds more than Dynamo's."""

from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table

__all__ = ["CustomGraphPass", "compile_fx", "config", "get_hash_for_files", "select_decomp_table"]


def config_patches(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """The Inductor settings that `torch.compile` derives from its `mode` and `options`."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config
