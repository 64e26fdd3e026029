"""The routings that the gates try. Each gives (tokens, top) ids."""

from collections.abc import Callable

import torch

Routing = Callable[[int, int, int, torch.Generator], torch.Tensor]


def even(tokens: int, top: int, experts: int, generator: torch.Generator) -> torch.Tensor:
    """As a router that favours none. A token's experts differ, if there are enough."""
    order = torch.rand(tokens, experts, generator=generator, device=generator.device).argsort(1)
    return order[:, torch.arange(top, device=generator.device) % experts]


def skewed(tokens: int, top: int, experts: int, generator: torch.Generator) -> torch.Tensor:
    """Most slots go to the last few experts, and so a token often has one twice."""
    draws = torch.rand(tokens, top, generator=generator, device=generator.device)
    return experts - 1 - (draws**16 * experts).long().clamp_(max=experts - 1)


def empty(tokens: int, top: int, experts: int, generator: torch.Generator) -> torch.Tensor:
    """Every other expert has no token, and nor has every third token an expert: their ids are -1 or E."""
    ids = even(tokens, top, experts, generator)
    ids[1::3] = -1
    return ids.masked_fill_((ids >= 0) & (ids % 2 == experts % 2), experts)
