"""The routings that the gates try. Each gives (tokens, top) ids."""

from collections.abc import Callable

import torch

Routing = Callable[[int, int, int, torch.Generator], torch.Tensor]


def even(tokens: int, top: int, experts: int, generator: torch.Generator) -> torch.Tensor:
    """Routes tokens to all experts alike. A token's experts differ, if there are enough."""
    order = torch.rand(tokens, experts, generator=generator, device=generator.device).argsort(1)
    return order[:, torch.arange(top, device=generator.device) % experts]


def skewed(tokens: int, top: int, experts: int, generator: torch.Generator) -> torch.Tensor:
    """Routes most slots to the last few experts, so that a token often has one twice."""
    draws = torch.rand(tokens, top, generator=generator, device=generator.device)
    return experts - 1 - (draws**16 * experts).long().clamp_(max=experts - 1)


def empty(tokens: int, top: int, experts: int, generator: torch.Generator) -> torch.Tensor:
    """Leaves every other expert and every third token unused, with ids of -1 or E."""
    ids = even(tokens, top, experts, generator)
    ids[1::3] = -1
    return ids.masked_fill_((ids >= 0) & (ids % 2 == experts % 2), experts)


ROUTINGS = {"exact": even, "skewed": skewed, "empty": empty}  # by the names of their gates
