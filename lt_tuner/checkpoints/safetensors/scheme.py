"""How one layer of a checkpoint is quantised."""

from collections.abc import Callable
from typing import NamedTuple

from lt_tuner.problems.formats import FORMAT_SPECS, SPEC_OF_SCALE_MODE


class Integers(NamedTuple):
    """Whole numbers that are packed into int32, and decode as `scale * (code - zero)`."""

    packing: str  # a key of `PACKINGS` in integers.py
    bits: int
    group_size: int | None  # or a row is one group
    is_symmetric: bool


class Scheme(NamedTuple):
    name: str  # the title of the weights' format, or else what they are
    scale_mode: str | None = None  # where the format has several
    quantize_x: bool = False  # whether it rounds activations to FP8
    integers: Integers | None = None
    stack_modes: tuple[str, ...] = ()  # of a layer of experts' stacks, where its file tells

    @classmethod
    def of_mode(cls, scale_mode: str, *others: str) -> "Scheme":
        spec = SPEC_OF_SCALE_MODE[scale_mode]
        return cls(
            spec.title,
            scale_mode if spec.scale_modes[1:] else None,
            stack_modes=(scale_mode, *others) * bool(others),
        )

    @property
    def op(self) -> str | None:
        """The operation that multiplies such a layer, or None if lt-tuner lacks the format."""
        specs = (each for each in FORMAT_SPECS.values() if each.title == self.name)
        return next((each.op if self.quantize_x else each.ops[-1] for each in specs), None)


class Schemes(NamedTuple):
    named: list[Scheme]  # all that the settings name
    of: Callable[[str, bool], Scheme | None]  # by a layer's name and whether it is the head, if quantised
