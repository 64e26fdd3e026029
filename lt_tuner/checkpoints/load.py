"""`lt_tuner.load`."""

import gc
import os
from importlib.util import find_spec
from typing import Any

import torch

from lt_tuner.errors import InputError, NoGpuError, UnsupportedError, first_line

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def load(
    path_or_hub_name: str | os.PathLike[str],
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype | str | None = None,
    *,
    gguf_file: str | None = None,
    revision: str | None = None,
    quantize_x: bool | None = None,
) -> Any:
    """Opens a GGUF file, or a folder or Hub repository of safetensors, as a transformers model.

    Quantised weights stay so. `gguf_file` chooses among several. `dtype` is that of the activations: by
    default the checkpoint's, or if it names none, bf16 on a GPU and fp32 on a CPU.
    `quantize_x` says whether FP8 layers may round them to FP8: by default, as the checkpoint's scheme does.
    """
    title = _name("load", path_or_hub_name)
    if not isinstance(quantize_x, bool | None):
        raise InputError(f"quantize_x must be True, False or None, not {quantize_x!r}")
    place, chosen = _device(device), _dtype(dtype)
    require_transformers("load")
    from lt_tuner.checkpoints.model import build, find_origin, open_checkpoint
    from lt_tuner.checkpoints.tokenizer import ORIGIN

    origin = find_origin(title, gguf_file, revision)
    checkpoint = open_checkpoint(origin)
    own = checkpoint.config.dtype if checkpoint.config.dtype in _DTYPES else None
    chosen = chosen or own or (torch.float32 if place.type == "cpu" else torch.bfloat16)
    try:
        model = build(checkpoint, title, place, chosen, quantize_x)
    except (torch.OutOfMemoryError, MemoryError):
        model = None  # raised below, so that no traceback keeps half a model alive
    if model is None:
        gc.collect()
        size = sum(each.stat().st_size for each in checkpoint.files)
        raise UnsupportedError(
            f"{place} has too little free memory for {title}, whose files have {size / 1e9:.3g} GB"
        )
    model.name_or_path = model.config.name_or_path = title
    name = os.path.abspath(origin.name) if os.path.isdir(origin.name) else origin.name
    setattr(model, ORIGIN, (name, *origin[1:]))
    return model


def load_tokenizer(
    path_or_hub_name: str | os.PathLike[str], *, gguf_file: str | None = None, revision: str | None = None
) -> Any:
    """Opens the tokeniser of what `load` takes, with its chat template. A GGUF file holds its own."""
    name = _name("load_tokenizer", path_or_hub_name)
    require_transformers("load_tokenizer")
    from lt_tuner.checkpoints.model import find_origin
    from lt_tuner.checkpoints.tokenizer import read_tokenizer

    return read_tokenizer(find_origin(name, gguf_file, revision))


def _name(user: str, given: object) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InputError(f"{user} takes a path or a name on the Hub, not {given!r}")
    return str(os.path.expanduser(given))


def require_transformers(user: str) -> None:
    if not all(map(find_spec, ("transformers", "accelerate"))):
        raise UnsupportedError(
            f"{user} needs transformers and accelerate: pip install 'lt-tuner[transformers]'"
        )


def _device(given: torch.device | str | int) -> torch.device:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{given!r} is no device: {first_line(error)}") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise InputError(f"the device must be a CUDA GPU or the CPU, not {device}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise NoGpuError(f"torch finds no GPU {device}; device='cpu' loads the model without one")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = vars(torch).get(given) if isinstance(given, str) else given
    if dtype not in _DTYPES:
        raise InputError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {given!r}")
    return dtype
