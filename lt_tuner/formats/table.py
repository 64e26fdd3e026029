"""The weight formats, each made from its row and its folder."""

from importlib import import_module

from lt_tuner.errors import InputError, quoted
from lt_tuner.formats.base import WeightFormat
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import FORMAT_SPECS, SPEC_OF_SCALE_MODE
from lt_tuner.problems.fusion import scale_modes_of
from lt_tuner.problems.problem import same_at_every_m
from lt_tuner.problems.spelling import squeeze

FORMATS: dict[str, WeightFormat] = {
    name: import_module(f"lt_tuner.formats.{name}.format").FORMAT for name in FORMAT_SPECS
}


def format_named(name: object) -> WeightFormat:
    """Returns the format of that name, in any case and with or without its underscore."""
    for each in FORMATS.values():
        if squeeze(name) == squeeze(each.spec.name):
            return each
    raise InputError(f"unknown weight format {quoted(name)}: choose from {', '.join(FORMATS)}")


def is_quantized(problem: Problem) -> bool:
    return problem.scale_mode in SPEC_OF_SCALE_MODE


def format_of(problem: Problem) -> WeightFormat:
    return format_in(problem.scale_mode)


@same_at_every_m
def formats_of(problem: Problem) -> tuple[WeightFormat, ...]:
    """Returns the format of each of a product's weight matrices, or nothing if they are not quantised."""
    return tuple(format_in(mode) for mode in scale_modes_of(problem) if mode in SPEC_OF_SCALE_MODE)


def format_in(scale_mode: str) -> WeightFormat:
    return FORMATS[SPEC_OF_SCALE_MODE[scale_mode].name].in_mode(scale_mode)
