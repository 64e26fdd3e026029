"""What search and replay need from a solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from lt_tuner.adapters.pytorch import current_stream
from lt_tuner.cuda.device import card
from lt_tuner.cuda.library import cublaslt
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import ALIGNMENT, Spec
from lt_tuner.problems import Problem
from lt_tuner.store.record import TORCH, Config, Target

# By name, in the order of the operation's `operand_specs`, which is that of a launch's addresses.
Operands = Mapping[str, torch.Tensor]

# (stream, workspace, out, *operands), all of them addresses.
Launch = Callable[..., None]

# Configs, best guesses first. None means "still looking", and lets the caller check its clock.
Configs = Iterator[Config | None]


class Bindings(NamedTuple):
    """Arguments of a call that decide neither which plan is right nor which is fast, by operand."""

    numbers: Mapping[str, float] = {}  # for scalars that are no tensors, and so have no address
    batch_strides: Mapping[str, int] = {}  # in elements, where they may not be dense
    specs: Mapping[str, Spec] = {}  # of FP8's scales and of routing, where their strides or types are others


@dataclass(frozen=True)
class Plan:
    """A runnable config. `run(out, operands, workspace)` enqueues its work on the current stream.

    The plan's device is current. Each tensor's memory is as the operation's specs say, though its shape may
    be folded differently. `workspace` is the address of `workspace_bytes` that hold anything, and that no
    concurrent call uses. A plan may be run from several threads at once.
    """

    run: Callable[[torch.Tensor, Operands, int], object]
    summary: str
    workspace_bytes: int = 0
    alignment: int = ALIGNMENT  # that every tensor's address needs
    launch: Launch | None = None  # the same work given bare addresses, which the hot path prefers
    bind: Callable[[Bindings], "Plan"] | None = None  # every plan of an operation with bindings has it
    spare_bytes: int = 0  # past the output's end, which it may overwrite
    # Whether `launch` takes `missing`, the rows that x lacks. They must leave the last tile some.
    takes_fewer_rows: bool = False

    def launch_on_parts(self) -> Launch:
        """The launch, for use on addresses inside tensors, which have only the usual alignment."""
        if self.launch is None or self.alignment > ALIGNMENT:
            raise UnsupportedError("the plan cannot run on a part of a tensor")
        return self.launch

    @classmethod
    def of_launch(
        cls,
        launch: Launch,
        device: torch.device,
        summary: str,
        workspace_bytes: int = 0,
        alignment: int = ALIGNMENT,
    ) -> "Plan":
        def run(out: torch.Tensor, operands: Operands, workspace: int) -> None:
            addresses = map(torch.Tensor.data_ptr, operands.values())
            launch(current_stream(device.index), workspace, out.data_ptr(), *addresses)

        return cls(run, summary, workspace_bytes, alignment, launch)


class Space:
    """One solver's configs for one problem."""

    def first_picks(self) -> list[Config]:
        """The configs that are tried whatever the budget."""
        return []

    def families(self) -> list[Configs]:
        """All configs, in groups that behave alike. A group gets less time the slower it proves."""
        return []

    def neighbours(self, config: Config) -> Configs:
        """The configs that differ a little from one that is doing well."""
        return iter(())


class ListedSpace(Space):
    def __init__(self, configs: Sequence[Config], always: int = 1) -> None:
        self._configs, self._always = list(configs), always

    def first_picks(self) -> list[Config]:
        return self._configs[: self._always]

    def families(self) -> list[Configs]:
        return [iter(self._configs[self._always :])]


class Solver(ABC):
    name: str

    # Whether the first pick is a vendor's heuristic, to be reported beside the winner.
    has_heuristic = False

    @property
    def version(self) -> str:
        """The revision, raised when a config comes to mean another plan, and any hash of kernel source."""
        return "1"

    def takes(self, problem: Problem) -> bool:
        """Whether the solver applies to the problem. If not, a change to it calls for no new search."""
        return True

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        """A config that needs no search to be right and to beat torch. May raise as `space` does."""
        return None

    def eager_default(self, problem: Problem, device: torch.device) -> Config | None:
        """As `default`, for one launch that costs the host less than torch's, and the GPU about as much."""
        return None

    def carried_over(self, problem: Problem, config: Config, device: torch.device) -> Config:
        """Adapts a config from another library or card to this one, or raises an LtTunerError."""
        return config

    def without_clusters(self, problem: Problem, config: Config, device: torch.device) -> Config | None:
        """The nearest config that a small share of a card can launch, if this one has clusters."""
        return None

    def build_padded(
        self, problem: Problem, config: Config, device: torch.device, row_strides: Mapping[str, int]
    ) -> Plan:
        """The same plan, for operands whose rows lie so many elements apart. May raise UnsupportedError."""
        raise UnsupportedError(f"the {self.name} solver reads only dense operands")

    @abstractmethod
    def space(self, problem: Problem, device: torch.device) -> Space:
        """The configs for the problem. Raises UnsupportedError, with the reason, if there are none."""

    @abstractmethod
    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        """Builds a plan. Raises an LtTunerError for a config, as from a file, that it would not offer."""


class TorchSolver(Solver):
    """torch's own operation, as a candidate like any other."""

    name = TORCH

    def __init__(self, compute: Callable[[Problem, Operands, torch.Tensor], object]) -> None:
        self._compute = compute

    def space(self, problem: Problem, device: torch.device) -> Space:
        return ListedSpace([{}])

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        compute = partial(self._compute, problem)
        return Plan(lambda out, operands, workspace: compute(operands, out), summary=TORCH)


def target_of(device: torch.device) -> Target | None:
    """The hardware and library that solvers run on."""
    if device.type != "cuda":
        return None
    found = card(device.index)
    return Target(card=found.name, sm_count=found.sm_count, cublaslt=cublaslt().version)
