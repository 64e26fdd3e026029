"""What the plugin knows of an engine, and what it decides for each layer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

_TOLERANCE = 0.05  # of a probe, in which both sides round a few times
UNMEASURED = "only on Hopper are our untuned kernels known to be faster"
NOT_INVARIANT = "no tuned batch-invariant range covers them"


class Engine(NamedTuple):
    config: Any  # the VllmConfig
    device: torch.device
    is_hopper: bool
    is_invariant: bool
    fuses: bool  # whether our pass sees its graphs

    @property
    def most_tokens(self) -> int:
        return int(self.config.scheduler_config.max_num_batched_tokens)

    @property
    def objection(self) -> str | None:
        """Why our untuned kernels may not replace vLLM's here, or None if they may."""
        if self.is_invariant:
            return NOT_INVARIANT
        return None if self.is_hopper else UNMEASURED


@dataclass(frozen=True)
class Taken:
    kind: str  # such as "bf16 layer"
    most_tokens: int | None = None  # beyond which vLLM's kernel runs
    graph_bytes: int = field(default=0, compare=False)  # of its weights, if a compiled graph reads them

    def counted(self, count: int) -> str:
        limit = f" up to {self.most_tokens} tokens" if self.most_tokens else ""
        return f"{count} {self.kind}{'s' * (count > 1)}{limit}"


@dataclass(frozen=True)
class Left:
    reason: str

    def counted(self, count: int) -> str:
        return f"{count} layer{'s' * (count > 1)} ({self.reason})"


def no_kernel_for(layer: Any) -> Left:
    return Left(
        f"we have no kernel for {type(getattr(layer, 'scheme', None) or layer.quant_method).__name__}"
    )


def signs(rows: int, columns: int, like: torch.Tensor) -> torch.Tensor:
    """Returns a probe's input, of 1 and -1. It leaves the engine's random numbers alone."""
    bits = torch.randint(2, (rows, columns), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2.0 * bits - 1).to(like.device)


def agree(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    """Whether vLLM's result shows that it reads the weights as we do."""
    return theirs.shape == ours.shape and bool((theirs - ours).norm() <= _TOLERANCE * ours.norm())
