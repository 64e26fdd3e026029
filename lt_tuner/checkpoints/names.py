"""What transformers would make of the names of a checkpoint's tensors."""

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from lt_tuner.checkpoints.fp8_experts import Place

_SPARE = (
    # For quantising activations and the key-value cache, which stay in 16 bits or are scaled as they come.
    r"(^|\.)(input|input_global|activation|output|prob|q|k|v|kv)_scale$",
    r"(^|\.)((input|output|[qkv]_bmm)_quantizer\._amax|kv_cache_scaling_factor)$",
    # Buffers that the model computes, and that older versions saved.
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"(^|\.)(masked_bias|position_ids)$",
)


class Names:
    def __init__(self, model: Any) -> None:
        self._model, self.tensors = model, model.state_dict()
        mapping = get_model_conversion_mapping(model)
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]
        tied_head = [r"^lm_head\.weight$"] if getattr(model.config, "tie_word_embeddings", False) else []
        self._spare = [
            *_SPARE,
            *tied_head,
            *_draft_layers(model.config),
            *(model._keys_to_ignore_on_load_unexpected or ()),
        ]
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}

    def is_needed(self, key: str) -> bool:
        """False for a tensor that has no place in the model, and rightly so."""
        name = self.renamed(key)[0]
        return name in self.tensors or not (
            name in self._buffers
            or any(re.search(each, key) or re.search(each, name) for each in self._spare)
        )

    def has_place(self, key: str) -> bool:
        """Whether it is a tensor of the model, or belongs to a layer that has a weight."""
        owner = key.rpartition(".")[0]
        places = key, f"{owner}.weight"
        return any(self.renamed(each)[0] in self.tensors for each in places) or bool(self.module_for(owner))

    def module_for(self, owner: str) -> str:
        """Empty if its weight has no place in the model, or is merged or split on the way."""
        for weight in (".weight", ".down_proj"):
            key, converter = self.renamed(owner + weight, convert=weight == ".weight")
            if key in self.tensors and not converter:
                return key.removesuffix(weight)
        return ""

    def place_among_experts(self, owner: str) -> tuple[str, Place] | None:
        """If transformers would stack its weight with those of other experts, their layer and its place."""
        key, pattern = self.renamed(f"{owner}.weight")
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        numbers, (path, _, stack) = re.findall(r"\.(\d+)(?=\.)", owner), key.rpartition(".")
        if not (pattern and converter and numbers and key in self.tensors):
            return None
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        if steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]:
            return None
        return path, Place(stack, int(numbers[-1]), converter.source_patterns.index(pattern))

    def renamed(self, key: str, convert: bool = True) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of any converter that changes it on the way."""
        return rename_source_key(
            key, self._renamings, self._converters * convert, self._model.base_model_prefix, self.tensors
        )


def _draft_layers(config: Any) -> list[str]:
    """The layers for multi-token prediction follow the model's own, and transformers does not run them."""
    text = config.get_text_config(decoder=True)
    first, count = (getattr(text, key, None) for key in ("num_hidden_layers", "num_nextn_predict_layers"))
    if not (isinstance(first, int) and isinstance(count, int)):
        return []
    return [rf"(^|\.)layers\.{number}\." for number in range(first, first + count)]
