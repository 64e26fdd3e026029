"""Runs launches side by side, as if they were one launch on the caller's stream."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from lt_tuner.cuda.driver import api, call, current_context, setting_up


def side_by_side(launches: Sequence[Callable[..., None]], device: torch.device) -> Callable[..., None]:
    """Joins launches that take a stream and the same arguments. In a capture they become branches."""
    first, *others = launches

    def launch(stream: int, *arguments: int) -> None:
        context = current_context()
        sides = [_side(device, context, stream, index) for index in range(len(others))]
        for side, forked, _ in sides:
            _order(stream, side, forked)
        try:
            first(stream, *arguments)
            for other, (side, _, _) in zip(others, sides, strict=True):
                other(side, *arguments)
        finally:  # the caller frees their memory as soon as this returns
            for side, _, joined in sides:
                _order(side, stream, joined)

    return launch


def _order(earlier: int, later: int, event: Any) -> None:
    call("cuEventRecord", event, earlier)
    call("cuStreamWaitEvent", later, event, 0)


@cache
def _side(device: torch.device, context: int, stream: int, index: int) -> tuple[int, Any, Any]:
    """A side stream and two events for `stream` alone, since a capture takes in all that it waits for."""
    with setting_up(device):
        side = call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        untimed = api().CUevent_flags.CU_EVENT_DISABLE_TIMING
        return int(side), call("cuEventCreate", untimed), call("cuEventCreate", untimed)
