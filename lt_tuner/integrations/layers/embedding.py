"""An embedding whose table stays in GGML's blocks."""

from typing import Any

import torch
from torch import nn

from lt_tuner.integrations.layers.linear import Q4KLinear, Q6KLinear


class KQuantEmbedding(nn.Module):
    """It decodes the rows that it looks up. A tied head is its `table` itself."""

    def __init__(self, table: Q4KLinear | Q6KLinear, padding_idx: int | None = None) -> None:
        super().__init__()
        self.table, self.padding_idx = table, padding_idx
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features

    @property
    def weight(self) -> torch.Tensor:
        return self.table.weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # An index would wrap a negative id around, where nn.Embedding refuses it.
        ids = input.where(input >= 0, self.num_embeddings).flatten()
        return self.table._decoded(ids).to(self.table.dtype).view(*input.shape, self.embedding_dim)

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        """Under the key that nn.Embedding has."""
        return self.table.state_dict(*arguments, **keywords)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if f"{prefix}weight" in state_dict:
            state_dict[f"{prefix}table.weight"] = state_dict.pop(f"{prefix}weight")
        super()._load_from_state_dict(state_dict, prefix, *others)
