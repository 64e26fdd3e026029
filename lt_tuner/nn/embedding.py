"""An embedding whose table stays quantised."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lt_tuner.nn.linear import QuantizedLinear


def is_embedding(module: object) -> bool:
    """Whether the module only looks rows up, and multiplies them by any `embed_scale`, as Gemma's does."""
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding") and type(module).__bases__ == (
        nn.Embedding,
    )
    return type(module) is nn.Embedding or (is_scaled and "embed_scale" in vars(module)["_buffers"])


class QuantizedEmbedding(nn.Embedding):
    """An embedding that decodes the rows that it looks up. A tied head is its `table` itself."""

    __module__ = "lt_tuner"
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self, table: QuantizedLinear, padding_idx: int | None = None, embed_scale: torch.Tensor | None = None
    ) -> None:
        nn.Module.__init__(self)  # nn.Embedding's would make a weight
        self.table, self.padding_idx = table, padding_idx
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features
        if embed_scale is not None:
            self.register_buffer("embed_scale", embed_scale, persistent=False)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return self.table.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.table.weight = value  # type: ignore[misc]
        else:
            super().__setattr__(name, value)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Lists only the table's buffers among distinct modules, and not the table itself.

        Otherwise PEFT would adapt it as a linear layer, and would not find a tied head under its own name.
        """
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            if remove_duplicate and module is self.table:
                (memo or set()).discard(module)
                module = nn.Module()
                for shared in ("_buffers", "_non_persistent_buffers_set"):
                    vars(module)[shared] = vars(self.table)[shared]
            yield name, module

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # An index would wrap a negative id around, where nn.Embedding refuses it.
        ids = input.where(input >= 0, self.num_embeddings).flatten()
        rows = self.table._operand().rows(ids).to(self.table.dtype).view(*input.shape, self.embedding_dim)
        return rows if (scale := self._buffers.get("embed_scale")) is None else rows * scale.to(rows.dtype)

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        """Returns the table's tensors as the embedding's own, as nn.Embedding does."""
        return self.table.state_dict(*arguments, **keywords)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in ("weight", *self.table.stored_names(self.table.format)[0]):
            if prefix + name in state_dict:
                state_dict[f"{prefix}table.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *others)
