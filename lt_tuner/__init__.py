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
    from lt_tuner.checkpoints.load import load, load_tokenizer
    from lt_tuner.formats.weight import QuantizedWeight
    from lt_tuner.integrations.torch.record import record
    from lt_tuner.integrations.torch.route_torch import route_torch
    from lt_tuner.integrations.transformers.generate import generate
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
    "generate",
    "load",
    "load_tokenizer",
    "nvfp4",
    "quantize",
    "record",
    "restore",
    "route_torch",
    "search",
]

# Loaded on first use, so that importing the package waits for neither torch nor pydantic.
# Those that are not in `__all__` are here for pickles, which then survive the move of a file.
_LAZY = {
    "api": ("search",),
    "checkpoints.gguf.weights": ("Q4KWeight", "Q6KWeight"),
    "checkpoints.load": ("load", "load_tokenizer"),
    "formats.weight": ("QuantizedWeight",),
    "integrations.torch.record": ("record",),
    "integrations.torch.route_torch": ("route_torch",),
    "integrations.transformers.generate": ("generate",),
    "nn.accelerate": ("accelerate", "restore", "_new_routed"),
    "nn.compressed_tensors": ("_compressed_forward",),
    "nn.embedding": ("QuantizedEmbedding",),
    "nn.experts_interface": ("RoutedConfig",),
    "nn.linear": ("FP8Linear", "NVFP4Linear", "Q4KLinear", "Q6KLinear", "QuantizedLinear"),
    "nn.quantize": ("quantize",),
    "nn.quantized_experts": ("QuantizedExperts",),
    "programs.autotune": ("autotune",),
    "store.record": ("Record",),
}

serve_old_modules()


def __getattr__(name: str) -> Any:
    if name in ("dispatcher", "nvfp4"):
        return import_module(f"lt_tuner.{name}")
    for module, names in _LAZY.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"lt_tuner.{module}"), name))
    raise AttributeError(f"module 'lt_tuner' has no attribute {name!r}")
