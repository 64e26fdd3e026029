"""What transformers would make of the names of a checkpoint's tensors."""

import re
from typing import Any

from lt_tuner.adapters.huggingface import Conversions, ignored_keys
from lt_tuner.checkpoints.safetensors.experts import Place

_SPARE = (
    # For quantising activations and the key-value cache, which stay in 16 bits or are scaled as they come.
    r"(^|\.)(input|input_global|activation|output|prob|q|k|v|kv)_scale$",
    r"(^|\.)((input|output|[qkv]_bmm)_quantizer\._amax|kv_cache_scaling_factor)$",
    # Buffers that the model computes, and that older versions saved.
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"(^|\.)(masked_bias|position_ids)$",
)


class Names(Conversions):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        tied_head = [r"^lm_head\.weight$"] if getattr(model.config, "tie_word_embeddings", False) else []
        self._spare = [*_SPARE, *tied_head, *_draft_layers(model.config), *ignored_keys(model)]
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}

    def is_needed(self, key: str) -> bool:
        """Whether a tensor is the model's, or else is not one of those that may be passed over."""
        name = self.renamed(key)[0]
        return name in self.tensors or not (
            name in self._buffers
            or any(re.search(each, key) or re.search(each, name) for each in self._spare)
        )

    def has_place(self, key: str) -> bool:
        """Whether the key names a tensor of the model, or belongs to a layer that has a weight."""
        owner = key.rpartition(".")[0]
        places = key, f"{owner}.weight"
        return any(self.renamed(each)[0] in self.tensors for each in places) or bool(self.module_for(owner))

    def module_for(self, owner: str) -> str:
        """Returns the model's name for a module, or "" if its weight has no place or is merged or split."""
        for weight in (".weight", ".down_proj"):
            key, converter = self.renamed(owner + weight, convert=weight == ".weight")
            if key in self.tensors and not converter:
                return key.removesuffix(weight)
        return ""

    def place_among_experts(self, owner: str) -> tuple[str, Place] | None:
        """Returns the layer of experts and the place in it where transformers would put a weight, if any."""
        key, pattern = self.renamed(f"{owner}.weight")
        numbers, (path, _, stack) = re.findall(r"\.(\d+)(?=\.)", owner), key.rpartition(".")
        if (part := self.part_of_stack(pattern)) is None or not numbers or key not in self.tensors:
            return None
        return path, Place(stack, int(numbers[-1]), part)


def _draft_layers(config: Any) -> list[str]:
    """Returns patterns of the layers for multi-token prediction, which transformers does not run."""
    text = config.get_text_config(decoder=True)
    first, count = (getattr(text, key, None) for key in ("num_hidden_layers", "num_nextn_predict_layers"))
    if not (isinstance(first, int) and isinstance(count, int)):
        return []
    return [rf"(^|\.)layers\.{number}\." for number in range(first, first + count)]
