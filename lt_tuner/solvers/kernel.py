"""What the solvers of our own kernels share: a config is a few named constants, each from a short list."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, product
from typing import Any

import torch

from lt_tuner.cuda import nvrtc
from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import CacheError, UnsupportedError
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Bindings, Configs, Plan, Solver, Space
from lt_tuner.store.record import Config

# A config that has been checked.
Settings = dict[str, Any]

# For one kernel, the values that each setting may take, in their natural order. "kernel" names the file.
Choices = Mapping[str, tuple[int | str, ...]]

C_TYPES = {
    "fp16": "fp16",
    "bf16": "bf16",
    "fp32": "fp32",
    "tf32": "fp32",
    "fp16x3": "fp32",
    "int32": "i32",
    "int64": "i64",
}

_COMPILED_AHEAD = 8


class KernelSolver(Solver):
    files: tuple[str, ...]
    headers: tuple[str, ...] = ()  # that macros name, such as the decoders of its formats

    # Raise it when a stored config would no longer be right, or would mean another launch.
    revision = 1

    @cached_property
    def version(self) -> str:
        names = (*(f"{name}.cu" for name in self.files), *self.headers)
        return f"{self.revision}-{nvrtc.fingerprint(*(nvrtc.source_files()[name] for name in names))}"

    @abstractmethod
    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        """Lists the allowed settings of each kernel. Raises UnsupportedError if none suits the problem."""

    @abstractmethod
    def guess(self, problem: Problem, gpu: Card) -> Settings:
        """Returns a config that is good without a search."""

    @abstractmethod
    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        """Returns the launch for these settings. Raises UnsupportedError if they do not go together."""

    def kernels(self, problem: Problem, gpu: Card, settings: Settings) -> list[Kernel]:
        """Lists the kernels of a plan that are worth compiling ahead."""
        return [self.kernel(problem, gpu, settings)]

    def fits(self, problem: Problem, gpu: Card, settings: Settings) -> bool:
        with suppress(UnsupportedError):
            return bool(self.kernel(problem, gpu, settings))
        return False

    def beats_torch(self, problem: Problem) -> bool:
        """Whether the guess is known to be faster than torch."""
        return True

    @abstractmethod
    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        """Builds the plan for settings that have been checked."""

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        gpu = _card_of(device)
        self.choices(problem, gpu)
        return self.guess(problem, gpu) if self.beats_torch(problem) else None

    def compile_ahead(self, problem: Problem, config: Config, device: torch.device) -> None:
        gpu = _card_of(device)
        _compile_ahead(self.kernels(problem, gpu, self.checked(problem, gpu, config)), gpu)

    def space(self, problem: Problem, device: torch.device) -> Space:
        return KernelSpace(self, problem, _card_of(device))

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        bind = partial(self.plan, problem, device, self.checked(problem, _card_of(device), config))
        return replace(bind(Bindings()), bind=bind)

    def without_clusters(self, problem: Problem, config: Config, device: torch.device) -> Config | None:
        has_clusters = self.kernel(problem, card(device.index), config).cluster > 1
        return {**config, "split": 1} if has_clusters else None

    def checked(self, problem: Problem, gpu: Card, config: Config) -> Settings:
        """Returns the config as settings, if each value is a choice. Nothing else may reach NVRTC."""
        for choices in self.choices(problem, gpu):
            if config.keys() == choices.keys() and all(
                type(value) in (int, str) and value in choices[name] for name, value in config.items()
            ):
                return {name: config[name] for name in choices}
        raise CacheError(f"the {self.name} solver has no such config for this problem")


def combinations(choices: Choices) -> Iterator[Settings]:
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def summary_of(settings: Settings) -> str:
    return ", ".join(
        str(value) if name == "kernel" else f"{name} {value}" for name, value in settings.items()
    )


def power_of_two_below(value: float, most: int) -> int:
    """The largest power of two up to `value` and `most`, and at least 1."""
    return 1 << max(0, min(int(value), most).bit_length() - 1)


def _card_of(device: torch.device) -> Card:
    gpu = card(device.index)
    nvrtc.check_capability(gpu.capability)
    return gpu


def _compile_ahead(kernels: Iterable[Kernel], gpu: Card) -> None:
    for kernel in kernels:
        nvrtc.compile_ahead(kernel.variant, nvrtc.architecture(gpu.capability))


class KernelSpace(Space):
    def __init__(self, solver: KernelSolver, problem: Problem, gpu: Card) -> None:
        self._solver, self._problem, self._gpu = solver, problem, gpu
        self._choices = {choices["kernel"][0]: choices for choices in solver.choices(problem, gpu)}
        self._guess = solver.guess(problem, gpu)
        self._compile_ahead([self._guess])

    def first_picks(self) -> list[Config]:
        return [self._guess]

    def families(self) -> list[Configs]:
        return [self._offer(self._every_config(choices)) for choices in self._choices.values()]

    def neighbours(self, config: Config) -> Configs:
        choices = self._choices[str(config["kernel"])]
        return self._offer(
            {**config, name: value}
            for name, values in choices.items()
            for value in values
            if value != config[name]
        )

    def _every_config(self, choices: Choices) -> Iterable[Settings]:
        """Yields every combination of the choices, the nearest to the guess first."""

        def distance(settings: Settings) -> int:
            return sum(
                abs(values.index(settings[name]) - values.index(self._guess[name]))
                for name, values in choices.items()
                if self._guess.get(name) in values
            )

        yield from sorted(combinations(choices), key=distance)

    def _offer(self, candidates: Iterable[Settings]) -> Configs:
        fitting = (each for each in candidates if self._solver.fits(self._problem, self._gpu, each))
        upcoming = deque(islice(fitting, _COMPILED_AHEAD))
        while upcoming:
            self._compile_ahead(upcoming)
            yield upcoming.popleft()
            upcoming.extend(islice(fitting, 1))

    def _compile_ahead(self, upcoming: Iterable[Settings]) -> None:
        for settings in upcoming:
            _compile_ahead(self._solver.kernels(self._problem, self._gpu, settings), self._gpu)
