"""Names the hardware and library that solvers run on."""

import torch

from lt_tuner.cuda.device import card
from lt_tuner.cuda.library import cublaslt
from lt_tuner.store.record import Target


def target_of(device: torch.device) -> Target | None:
    if device.type != "cuda":
        return None
    found = card(device.index)
    return Target(card=found.name, sm_count=found.sm_count, cublaslt=cublaslt().version)
