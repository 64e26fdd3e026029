"""Search, verify, cache and replay the fastest correct way to run a product on an NVIDIA GPU.

The names in `__all__`, `dispatcher.__all__` and `nvfp4.__all__` are the public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lt_tuner.errors import (
    CacheError,
    InputError,
    LtTunerError,
    LtTunerWarning,
    MissError,
    NoGpuError,
    SearchError,
    UnsupportedError,
)
from lt_tuner.pickles import serve_old_modules
from lt_tuner.problems import Problem

if TYPE_CHECKING:
    from lt_tuner import dispatcher, nvfp4
    from lt_tuner.api import search
    from lt_tuner.checkpoints.gguf.weights import Q4KWeight, Q6KWeight
    from lt_tuner.checkpoints.load import load
    from lt_tuner.formats.weight import QuantizedWeight
    from lt_tuner.integrations.torch.record import record
    from lt_tuner.integrations.torch.route_torch import route_torch
    from lt_tuner.nn.accelerate import accelerate, restore
    from lt_tuner.nn.linear import FP8Linear, NVFP4Linear, Q4KLinear, Q6KLinear, QuantizedLinear
    from lt_tuner.nn.quantize import quantize
    from lt_tuner.programs.autotune import autotune
    from lt_tuner.store.record import Record

__version__ = "0.1.0"

__all__ = [
    "CacheError",
    "FP8Linear",
    "InputError",
    "LtTunerError",
    "LtTunerWarning",
    "MissError",
    "NVFP4Linear",
    "NoGpuError",
    "Problem",
    "Q4KLinear",
    "Q4KWeight",
    "Q6KLinear",
    "Q6KWeight",
    "QuantizedLinear",
    "QuantizedWeight",
    "Record",
    "SearchError",
    "UnsupportedError",
    "accelerate",
    "autotune",
    "dispatcher",
    "load",
    "nvfp4",
    "quantize",
    "record",
    "restore",
    "route_torch",
    "search",
]

# Loaded on first use, so that importing the package waits for neither torch nor pydantic.
_LAZY = {
    "search": "lt_tuner.api",
    "accelerate": "lt_tuner.nn.accelerate",
    "autotune": "lt_tuner.programs.autotune",
    "restore": "lt_tuner.nn.accelerate",
    "record": "lt_tuner.integrations.torch.record",
    "route_torch": "lt_tuner.integrations.torch.route_torch",
    "load": "lt_tuner.checkpoints.load",
    "quantize": "lt_tuner.nn.quantize",
    **dict.fromkeys(
        ("FP8Linear", "NVFP4Linear", "Q4KLinear", "Q6KLinear", "QuantizedLinear"), "lt_tuner.nn.linear"
    ),
    "Record": "lt_tuner.store.record",
    **dict.fromkeys(("Q4KWeight", "Q6KWeight"), "lt_tuner.checkpoints.gguf.weights"),
    "QuantizedWeight": "lt_tuner.formats.weight",
    # Not public. Pickles name them here, as they do the layers, so that their files may move.
    "QuantizedEmbedding": "lt_tuner.nn.embedding",
    "QuantizedExperts": "lt_tuner.nn.quantized_experts",
    "RoutedConfig": "lt_tuner.nn.experts_interface",
    "_new_routed": "lt_tuner.nn.accelerate",
}

serve_old_modules()


def __getattr__(name: str) -> Any:
    if name in ("dispatcher", "nvfp4"):
        return import_module(f"lt_tuner.{name}")
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'lt_tuner' has no attribute {name!r}")
