"""The problem of one aten operation, from the inputs that the profiler recorded for it."""

from collections.abc import Mapping
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.problem import EPILOGUE_NAMES, FP4
from lt_tuner.problems.scale_modes import RECIPES, Scale, fitting_modes, modes_for
from lt_tuner.problems.spelling import parse_layout
from lt_tuner.workloads.operands import Matrix, known_dtype, problem_of

_PLAIN = ("aten::mm", "aten::bmm", "aten::_int_mm")
_ADDING = ("aten::addmm", "aten::baddbmm", "aten::_addmm_activation")
_SCALED = ("aten::_scaled_mm", "aten::_scaled_mm_v2")
_UNREAD = ("aten::mv", "aten::addmv", "aten::addbmm", "aten::_scaled_grouped_mm")
_GROUPED = "aten::_grouped_mm"
PRODUCTS = frozenset((*_PLAIN, *_ADDING, *_SCALED, *_UNREAD, _GROUPED))

_TYPES = {
    "c10::Half": "fp16",
    "c10::BFloat16": "bf16",
    "float": "fp32",
    "signed char": "int8",
    "c10::Float8_e4m3fn": "fp8_e4m3",
    "c10::Float8_e5m2": "fp8_e5m2",
    "c10::Float4_e2m1fn_x2": "fp4_e2m1",
}
# By their numbers in c10::ScalarType.
_OUTPUTS = {"5": "fp16", "6": "fp32", "15": "bf16", "23": "fp8_e5m2", "24": "fp8_e4m3"}
_SCALE_TYPES = {**_TYPES, "c10::Float8_e8m0fnu": "e8m0", "unsigned char": "bytes"}
# As the profiler prints them. NVFP4 may also have a scale for each tensor.
_RECIPES: dict[tuple[str | None, ...], str] = {(f"[{a}]", f"[{b}]"): mode for (a, b), mode in RECIPES.items()}
_RECIPES["[2, 0]", "[2, 0]"] = "nvfp4"
RECORDED = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs")


class _Input(NamedTuple):
    type: str
    sizes: list[int]
    strides: list[int] | None  # an older torch records neither these nor the value
    value: str | None


def aten_problem(name: str, recorded: Mapping[str, Any], options: ProblemOptions, tf32: bool) -> Problem:
    if name in _UNREAD:
        raise InputError(name)
    inputs = [_Input(*each) for each in zip_longest(*(recorded.get(key) or () for key in RECORDED))]
    if name == _GROUPED:
        return _grouped(*inputs[:2])
    first = 1 if name in _ADDING else 0
    letters = "nt" if name in (*_SCALED, "aten::_int_mm") else parse_layout(options.layout or "nn")
    a, b = _matrix(inputs[first], letters[0], tf32), _matrix(inputs[first + 1], letters[1], tf32)
    rest = inputs[first + 2 :]
    if name in _SCALED:
        return _scaled(name, a, b, rest, options)
    scalars = [each.value for each in rest if each.type == "Scalar"]
    activation = None
    if name == "aten::_addmm_activation":
        activation = "gelu_tanh" if scalars.pop() == "True" else "relu"
    # The overloads with an out_dtype have it before beta and alpha.
    out_dtype = _output(scalars.pop(0)) if len(scalars) % 2 else None
    # Any other addend is summed into a plain product.
    has_bias = (
        name in _ADDING
        and inputs[0].sizes[-1:] == [prod(inputs[0].sizes)] == [b.columns]
        and (not scalars or scalars[0] is None or float(scalars[0] or 1) == 1)
    )
    epilogue = EPILOGUE_NAMES[has_bias, activation]
    return problem_of(a, b, ProblemOptions(out_dtype=out_dtype, epilogue=epilogue))


def _matrix(tensor: _Input, letter: str, tf32: bool) -> Matrix:
    dtype = known_dtype(tensor.type, _TYPES)
    batch, rows, columns = map(int, tensor.sizes if len(tensor.sizes) == 3 else (1, *tensor.sizes))
    *outer, row_stride, column_stride = tensor.strides or ((columns, 1) if letter == "n" else (1, rows))
    dtype = "tf32" if tf32 and dtype == "fp32" else dtype
    return Matrix(dtype, rows, columns, row_stride, column_stride, batch, outer[0] if outer else None)


def _grouped(a: _Input, b: _Input) -> Problem:
    if (len(a.sizes), len(b.sizes)) != (2, 3):
        raise InputError(f"{_GROUPED} of other than rows in groups")
    layout = "nt" if b.strides and b.strides[1] == 1 else "nn"
    dtype = known_dtype(a.type, _TYPES)
    said = ProblemOptions(op="grouped_matmul", dtype=dtype, layout=layout, experts=b.sizes[0])
    return make_problem((a.sizes[0], b.sizes[2], a.sizes[1]), said)


def _output(value: str | None) -> str | None:
    return None if value is None else known_dtype(value, _OUTPUTS)


def _scaled(name: str, a: Matrix, b: Matrix, rest: list[_Input], options: ProblemOptions) -> Problem:
    if a.dtype == FP4:
        a, b = _unpacked(a), _unpacked(b.transposed()).transposed()
    if name == "aten::_scaled_mm":
        scale_a, scale_b, bias, _, out, fast_accum = rest[:6]
        scales = (Scale(_SCALE_TYPES.get(each.type, ""), tuple(each.sizes)) for each in (scale_a, scale_b))
        mode = next(iter(fitting_modes(modes_for(a.dtype), (a.rows, b.columns, a.columns), *scales)), None)
    else:
        _, recipe_a, _, _, recipe_b, _, bias, out, _, fast_accum = rest[:10]
        mode = _RECIPES.get((recipe_a.value, recipe_b.value))
    if mode is None:
        raise InputError("scales of another kind")
    said = ProblemOptions(
        # Unless told otherwise, torch gives the operands' type.
        out_dtype=a.dtype if out.value == "" else _output(out.value) or options.out_dtype,
        scale_mode=mode,
        fast_accum=fast_accum.value or options.fast_accum,
        epilogue="bias" if bias.sizes else None,
    )
    return problem_of(a, b, said)


def _unpacked(matrix: Matrix) -> Matrix:
    """The matrix in FP4 values, of which each element of the tensor holds two."""
    return matrix._replace(columns=2 * matrix.columns, row_stride=2 * matrix.row_stride)
