"""Makes transformers' `save_pretrained` write the `quantization_config` that a model's layers call for.

Models share configs, so the mark is put on a copy, and only while a model is saved.
"""

import copy
import sys
from functools import cache, wraps
from typing import Any

QUANT_METHOD = "lt_tuner"


def mark_when_saving(kind: type) -> None:
    """From now on, a model that has layers of that kind is saved as quantised."""
    if module := sys.modules.get("transformers.modeling_utils"):
        _wrap_save(module.PreTrainedModel, kind)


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
        if layers:
            marked.quantization_config = {"quant_method": QUANT_METHOD, **_activations(layers)}
            # A model's original format may join or split matrices, which codes and scales do not survive.
            keywords.setdefault("save_original_format", False)
        self.config = marked
        try:
            return stock(self, *arguments, **keywords)
        finally:
            self.config = config

    base.save_pretrained = save_pretrained


def _activations(layers: dict[str, Any]) -> dict[str, bool | list[str]]:
    """The FP8 layers' `quantize_x`, or if they differ, the names of those that keep 16 bits."""
    choices = {name: each.quantize_x for name, each in layers.items() if hasattr(each, "quantize_x")}
    kept = [name for name, rounds in choices.items() if not rounds]
    return {"quantize_x": kept if 0 < len(kept) < len(choices) else not kept} if choices else {}
