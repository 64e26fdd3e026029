"""The names of vLLM that the plugin needs. Importing this module fails if one has moved."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode, get_current_vllm_config, set_current_vllm_config
from vllm.model_executor.kernels.linear import _POSSIBLE_KERNELS, MPLinearKernel
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

__all__ = [
    "InductorPass",
    "LinearBase",
    "MPLinearKernel",
    "MergedColumnParallelLinear",
    "ParallelLMHead",
    "RoutedExperts",
    "UnquantizedFusedMoEMethod",
    "VocabParallelEmbedding",
    "get_current_vllm_config",
    "replace_parameter",
    "scalar_types",
    "set_current_vllm_config",
]

UNQUANTIZED_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
RMS_NORM, FUSED_ADD_RMS_NORM = (
    torch.ops.vllm_ir.rms_norm.default,
    torch.ops.vllm_ir.fused_add_rms_norm.default,
)

_PARAMETERS = {
    UnquantizedLinearMethod.apply: "self layer x bias",
    UnquantizedEmbeddingMethod.apply: "self layer x bias",
    MPLinearKernel.apply_weights: "self layer x bias",
    UnquantizedFusedMoEMethod.apply: "self layer x topk_weights topk_ids shared_experts shared_experts_input",
}
for _method, _names in _PARAMETERS.items():
    if list(signature(_method).parameters) != _names.split():
        raise ImportError(f"{_method.__qualname__} takes other arguments")


def is_batch_invariant() -> bool:
    return bool(envs.VLLM_BATCH_INVARIANT)


def compiles(config: Any) -> bool:
    return bool(config.compilation_config.mode != CompilationMode.NONE)


def compiles_with_inductor(config: Any) -> bool:
    compilation = config.compilation_config
    return bool(compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor")


def offloads_weights(config: Any) -> bool:
    return bool(config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size)


def compile_range() -> range:
    """The numbers of tokens that the graph being compiled will serve."""
    found = get_pass_context().compile_range
    return range(found.start, found.end + 1)


@contextmanager
def preferring(kernel: type) -> Iterator[None]:
    """Offers a mixed-precision kernel first. `register_linear_kernel` would offer it last, and so never."""
    kernels = _POSSIBLE_KERNELS.setdefault(current_platform._enum, [])
    kernels.insert(0, kernel)
    try:
        yield
    finally:
        kernels.remove(kernel)
