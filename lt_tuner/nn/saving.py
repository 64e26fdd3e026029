"""Makes transformers' `save_pretrained` write the `quantization_config` that a model's layers call for.

Models share configs, so the mark is put on a copy, and only while a model is saved.
"""

import copy
from collections import defaultdict
from functools import cache, wraps
from typing import Any

from torch import nn

from lt_tuner.adapters.huggingface import QUANT_METHOD, imported_class
from lt_tuner.formats.int4.format import scheme_of
from lt_tuner.formats.table import FORMATS


def mark_when_saving(kind: type) -> None:
    """Makes every model that has layers of that class save itself as quantised."""
    if base := imported_class("transformers.modeling_utils", "PreTrainedModel"):
        _wrap_save(base, kind)


@cache
def _wrap_save(base: Any, kind: type) -> None:
    stock = base.save_pretrained

    @wraps(stock)
    def save_pretrained(self: Any, *arguments: Any, **keywords: Any) -> Any:
        config, own = self.config, getattr(self.config, "quantization_config", None)
        layers = {
            name: each for name, each in self.named_modules(remove_duplicate=False) if isinstance(each, kind)
        }
        is_marked = isinstance(own, dict) and own.get("quant_method") == QUANT_METHOD
        if not (is_marked if own else layers):
            return stock(self, *arguments, **keywords)
        marked = copy.copy(config)
        vars(marked).pop("quantization_config", None)
        if standard := layers and _as_compressed_tensors(self, layers):
            marked.quantization_config = standard
            state = keywords.get("state_dict") or self.state_dict()
            misfits = {f"{name}.weight" for name in layers}
            keywords["state_dict"] = {key: each for key, each in state.items() if key not in misfits}
        elif layers:
            marked.quantization_config = {"quant_method": QUANT_METHOD, **_activations(layers)}
        if layers:
            # A model's original format may join or split matrices, which codes and scales do not survive.
            keywords.setdefault("save_original_format", False)
        self.config = marked
        try:
            return stock(self, *arguments, **keywords)
        finally:
            self.config = config

    base.save_pretrained = save_pretrained


def _as_compressed_tensors(model: Any, layers: dict[str, Any]) -> dict[str, Any] | None:
    """Returns that package's settings, if all the layers are in int4 and stand for an nn.Linear."""
    modules, targets = dict(model.named_modules(remove_duplicate=False)), defaultdict[Any, list[str]](list)
    for name, layer in layers.items():
        was_linear = not (hasattr(layer, "nf") or isinstance(modules[name.rpartition(".")[0]], nn.Embedding))
        if layer.format != "int4" or layer.dimensions > 2 or not was_linear:
            return None
        targets[tuple(scheme_of(layer.quantized_weights[0].packed).items())].append(name)
    groups = {
        f"group_{at}": {"targets": names if len(targets) > 1 else ["Linear"], "weights": dict(weights)}
        for at, (weights, names) in enumerate(targets.items())
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [
            name for name, each in modules.items() if isinstance(each, nn.Linear) and name not in layers
        ],
    }


def _activations(layers: dict[str, Any]) -> dict[str, bool | list[str]]:
    """Returns the layers' `quantize_x`, or if they differ, the names of those that keep 16 bits."""
    choices = {name: each.quantize_x for name, each in layers.items() if FORMATS[each.format].spec.plain_op}
    kept = [name for name, rounds in choices.items() if not rounds]
    return {"quantize_x": kept if 0 < len(kept) < len(choices) else not kept} if choices else {}
