"""Builds a model from its config alone, for timing."""

from pathlib import Path
from typing import Any

import torch
import transformers

from lt_tuner.checkpoints import configs
from lt_tuner.checkpoints.json_files import read_json
from lt_tuner.checkpoints.model import attention_for
from lt_tuner.checkpoints.no_fetching import no_hub_kernels
from lt_tuner.checkpoints.safetensors.checkpoint import quantization_of
from lt_tuner.checkpoints.source import Source
from lt_tuner.errors import InputError, UnsupportedError


def random_model(name: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Takes a folder, its config.json or a name on the Hub, from which it fetches only that file."""
    path = Path(name).expanduser()
    source = Source(str(path.parent if path.name == "config.json" else path) if path.exists() else name)
    if name.lower().endswith(".gguf") or quantization_of(source):
        raise InputError(
            f"{name} is quantised: for random weights, name the original model and add --quantize"
        )
    config = configs.model_config(read_json(file := source.fetch("config.json")), str(file))
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)
    torch.manual_seed(0)
    try:
        with no_hub_kernels(), configs.blaming(f"the config of {name} makes no language model"), device:
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=False, **attention_for(config)
            )
    except torch.OutOfMemoryError:
        raise UnsupportedError(f"{device} has too little free memory for {name}") from None
    return model.requires_grad_(False).eval()
