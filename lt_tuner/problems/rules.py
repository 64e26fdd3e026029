"""Turns a shape and options into a problem: each operation's defaults, and what it refuses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from math import prod

from lt_tuner.errors import InputError, quoted
from lt_tuner.problems import attention, experts, fusion, spelling
from lt_tuner.problems.formats import (
    FORMAT_SPECS,
    MIXED,
    SPEC_OF_SCALE_MODE,
    WEIGHT_MODES,
    FormatSpec,
    type_objection,
)
from lt_tuner.problems.limits import MAX_RANGE_M, MAX_SCAN_ELEMENTS, MAX_SIZE
from lt_tuner.problems.problem import (
    BITS,
    EPILOGUES,
    FP4,
    FP8,
    SCALE_MODES,
    Problem,
    canonical_layout,
    problem_of,
)
from lt_tuner.problems.ranges import check_order, split_range
from lt_tuner.problems.scale_modes import BLOCKS, TILED, grid_shapes

# Operand type -> output types, the default first.
MATMUL_OUTPUTS = {
    "fp16": ("fp16", "fp32"),
    "bf16": ("bf16", "fp32"),
    "fp32": ("fp32",),
    "tf32": ("fp32",),
    "fp16x3": ("fp32",),
    "int8": ("int32",),
}
SCALED_OUTPUTS = ("bf16", "fp16", "fp32")
SCAN_OUTPUTS = {
    "fp32": ("fp32",),
    "fp16": ("fp16", "fp32"),
    "bf16": ("bf16", "fp32"),
    "int32": ("int64", "int32"),
    "int64": ("int64",),
}
FP8_LINEAR_MODES = FORMAT_SPECS["fp8"].scale_modes
_SCALED_OPERANDS = (*FP8, "fp4_e2m1")


@dataclass(frozen=True, kw_only=True)
class ProblemOptions:
    """The options as the user wrote them. None asks for the operation's default."""

    op: object = None
    dtype: object = None
    dtype_b: object = None
    layout: object = None
    out_dtype: object = None
    scale_mode: object = None
    fast_accum: object = None
    epilogue: object = None
    batch: object = None
    scale_layout: object = None
    dim: object = None
    fusion: object = None
    experts: object = None
    top_k: object = None


@dataclass(frozen=True)
class Rule:
    """How an operation's problems are written, and the traits by which other code tells it from the rest."""

    parse: Callable[[Sequence[int], ProblemOptions], Problem]
    aliases: str = ""
    layout: str | None = None  # where the name is only another operation's, with this default layout
    is_scan: bool = False  # it runs along a `dim`, which is the middle of its three sizes
    is_dense: bool = False  # a product of unquantised matrices, in any layout
    has_tokens: bool = True  # M counts them
    x_dtypes: tuple[str, ...] = ()  # where it takes no others, the default first
    implied: Mapping[str, str] = field(default_factory=dict)  # its problems' values that no option spells
    fuses: str = ""  # the operation whose products it runs together
    has_experts: bool = False  # its weights are a stack
    has_top_k: bool = False  # of which each token takes several
    has_heads: bool = False  # which its fusion spells


def make_problem(shape: spelling.Shape, options: ProblemOptions | None = None) -> Problem:
    options = options or ProblemOptions()
    first_m, shape = split_range(shape)
    problem = RULES[parse_op(options.op)].parse(spelling.parse_shape(shape), options)
    if not problem.fusion and _spelled_fusion(options.fusion or ""):
        raise InputError(
            f"{problem.op} takes no fusion: choose the operation from {', '.join(FUSED.values())}"
        )
    if not problem.experts and any(_count(name, getattr(options, name)) for name in ("experts", "top_k")):
        raise InputError(
            f"{problem.op} takes no experts or top_k: choose the operation experts or grouped_matmul"
        )
    return problem if first_m is None else over_range(problem, first_m)


def parse_op(value: object) -> str:
    return "matmul" if value is None else spelling.choose("operation", value, _ALIASES)


def unknown_part(stored: object) -> str | None:
    """Names any part of a stored problem that this release does not know."""
    if not isinstance(stored, dict):
        return None
    known = {
        "op": [op for op, rule in RULES.items() if not rule.layout],
        "epilogue": EPILOGUES,
        "dtype": BITS,
        "out_dtype": BITS,
        "scale_mode": SCALE_MODES,
    }
    for name, names in known.items():
        if isinstance(value := stored.get(name), str) and value not in names:
            return f"the {name} {value[:60]!r}"
    return None


def over_range(problem: Problem, first: int, batch_invariant: bool = False) -> Problem:
    """Returns `problem` at every M from `first` to its own."""
    check_order(first, problem.m)
    if first == problem.m and not batch_invariant:
        return problem
    if reason := _objection(problem, batch_invariant):
        raise InputError(
            f"{problem} cannot {'be batch-invariant' if batch_invariant else 'have a range of M'}: {reason}"
        )
    return replace(problem, first_m=first, batch_invariant=batch_invariant)


def _objection(problem: Problem, batch_invariant: bool) -> str | None:
    """Returns why a range's every M cannot be verified on the first rows of one set of operands."""
    if not RULES[problem.op].has_tokens:
        return "its M is not a number of tokens"
    if problem.experts and not problem.top_k and batch_invariant:
        return "a row's place decides its group"
    if RULES[problem.op].fuses and batch_invariant:
        return "tune its ordinary products so, and they run in its place"
    if problem.m > MAX_RANGE_M:
        return f"each M is verified, so the limit is {MAX_RANGE_M:,}"
    if problem.batch > 1 or problem.layout[0] != "n":
        return "a must be one row-major matrix"
    tiled = problem.op == "scaled_matmul" and problem.scale_mode in TILED
    if tiled or (problem.dtype == FP4 and problem.scale_layout == "tiled"):
        return "the layout of a's scales depends on M"
    return None


def quantized_problem(
    op: str,
    sizes: Sequence[int],
    dtype: str,
    scale_mode: str,
    batch: int = 1,
    has_bias: bool = False,
    scale_layout: str = "plain",
) -> Problem:
    """Returns a product with quantised weights, whose format follows from the scale mode."""
    m, n, k = sizes
    if scale_mode in FP8_LINEAR_MODES and grid_shapes(scale_mode, (m, n, k))[1] == (1, 1):
        scale_mode = "tensor"
    return Problem(
        op=op,
        m=m,
        n=n,
        k=k,
        batch=batch,
        dtype=dtype,
        dtype_b=SPEC_OF_SCALE_MODE[scale_mode].dtype,
        out_dtype="fp16" if dtype == FP4 else dtype,
        layout="nt",
        epilogue="bias" if has_bias else "none",
        scale_mode=scale_mode,
        scale_layout=scale_layout,
    )


def scan_problem(outer: int, length: int, inner: int, dtype: str, out_dtype: str) -> Problem:
    return problem_of("cumsum", (outer, length, inner), dtype, "", out_dtype=out_dtype)


def _cumsum(sizes: Sequence[int], options: ProblemOptions) -> Problem:
    dim = -1 if options.dim is None else spelling.parse_dim(options.dim)
    if not -len(sizes) <= dim < len(sizes):
        raise InputError(f"dim {dim} is out of range for a shape of {len(sizes)} sizes")
    if prod(sizes) > MAX_SCAN_ELEMENTS:
        raise InputError(f"a scan may have at most {MAX_SCAN_ELEMENTS:,} elements")
    dtype = _given(options.dtype, spelling.parse_dtype, "fp16")
    if dtype not in SCAN_OUTPUTS:
        raise InputError(f"cumsum takes {', '.join(SCAN_OUTPUTS)}, not {dtype}")
    out_dtype = _given(options.out_dtype, spelling.parse_dtype, SCAN_OUTPUTS[dtype][0])
    if out_dtype not in SCAN_OUTPUTS[dtype]:
        raise InputError(f"sums of {dtype} are {' or '.join(SCAN_OUTPUTS[dtype])}, not {out_dtype}")
    dim %= len(sizes)
    problem = scan_problem(prod(sizes[:dim]), sizes[dim], prod(sizes[dim + 1 :]), dtype, out_dtype)
    return _with_nothing_ignored(problem, options, has_dim=True)


def _nvfp4_gemv(sizes: Sequence[int], options: ProblemOptions) -> Problem:
    if len(sizes) < 2 or tuple(sizes[1:-1]) not in ((), (1,)):
        raise InputError("nvfp4_gemv takes a shape MxK or Mx1xK, and the number of matrices as its batch")
    return _quantized(FORMAT_SPECS["nvfp4"], "nvfp4_gemv", (sizes[0], 1, sizes[-1]), options)


def _quantized(format: FormatSpec, op: str, sizes: Sequence[int], options: ProblemOptions) -> Problem:
    if (k := _three(sizes)[2]) % format.block:
        raise InputError(f"{format.title} has blocks of {format.block} values along K, so K cannot be {k}")
    mode, batch, layout = format.scale_modes[0], 1, "plain"
    if format.has_tiles:
        batch, layout = _batch(options), _given(options.scale_layout, spelling.parse_scale_layout, layout)
    if len(format.scale_modes) > 1:
        mode = _given(options.scale_mode, spelling.parse_scale_mode, mode)
        options = replace(options, scale_mode=None)
    if mode not in format.scale_modes:
        raise InputError(f"{op} takes the scale modes {', '.join(format.scale_modes)}, not {mode}")
    _check_sizes(*sizes, batch)
    dtype = _x_dtype(op, options)
    if reason := type_objection(mode, dtype):
        raise InputError(reason)
    has_bias = dtype != FP4 and _given(options.epilogue, spelling.parse_epilogue, "none") == "bias"
    return _with_nothing_ignored(quantized_problem(op, sizes, dtype, mode, batch, has_bias, layout), options)


def _fused(single: str, sizes: Sequence[int], options: ProblemOptions) -> Problem:
    whole = RULES[single].parse(sizes, replace(options, fusion=None))
    spelled, op = _spelled_fusion(options.fusion or ""), FUSED.get(whole.op)
    if op is None:
        raise InputError(f"FP8 weights are fused by {FUSED['w8a16_linear']}, whose dtype is x's")
    problem = replace(whole, op=op, fusion=spelled)
    _check_tunable(problem, fusion.objection)
    return problem


def _mixed(sizes: Sequence[int], options: ProblemOptions) -> Problem:
    whole = RULES[RULES[fusion.FUSED_MIXED].fuses].parse(sizes, replace(options, fusion=None))
    spelled = _spelled_fusion(options.fusion or "")
    problem = replace(whole, op=fusion.FUSED_MIXED, dtype_b=MIXED, scale_mode=MIXED, fusion=spelled)
    _check_tunable(problem, fusion.objection)
    return problem


def _experts(op: str, sizes: Sequence[int], options: ProblemOptions) -> Problem:
    mode = _given(
        options.scale_mode, spelling.parse_scale_mode, "none" if op == experts.EXPERTS else "tensor"
    )
    if mode not in ("none", *WEIGHT_MODES):
        raise InputError(f"experts take the scale modes of the weight formats, not {mode}")
    count, top_k = (_required(op, name, getattr(options, name)) for name in ("experts", "top_k"))
    own = fusion.parse_fusion(options.fusion or "")
    own = own._replace(glu=own.glu or "silu")
    has_bias = _given(options.epilogue, spelling.parse_epilogue, "none") == "bias"
    problem = experts.experts_problem(
        _three(sizes), _x_dtype(op, options), count, top_k, str(own.glu), own.modes or [mode] * 2, has_bias
    )
    spelled = str(own._replace(modes=fusion.fusion_of(problem).modes))
    return _stacked(replace(problem, op=op, fusion=spelled), replace(options, fusion=None))


def _grouped_matmul(sizes: Sequence[int], options: ProblemOptions) -> Problem:
    groups = _required("grouped_matmul", "experts", options.experts)
    (m, n, k), layout = _three(sizes), _given(options.layout, spelling.parse_layout, "nn")
    problem = experts.grouped_problem(m, n, k, _x_dtype("grouped_matmul", options), groups, layout)
    return _stacked(problem, replace(options, layout=None))


def _decode_attention(sizes: Sequence[int], options: ProblemOptions) -> Problem:
    if len(sizes) != 3:
        raise InputError(
            "decode_attention takes a shape of new tokens, slots and head size, such as 1x4096x128"
        )
    (m, n, k), dtype = sizes, _x_dtype("decode_attention", options)
    own = attention.parse_attention(str(options.fusion or ""), k)
    problem = attention.attention_problem((m, n, k), _batch(options), dtype, own)
    _check_tunable(problem, attention.objection)
    return _with_nothing_ignored(problem, replace(options, fusion=None))


def _stacked(problem: Problem, options: ProblemOptions) -> Problem:
    _check_tunable(problem, experts.objection)
    return _with_nothing_ignored(problem, options)


def _check_tunable(problem: Problem, objection: Callable[[Problem], str | None]) -> None:
    if reason := objection(problem):
        raise InputError(f"{problem} cannot be tuned: {reason}")


def _required(op: str, name: str, value: object) -> int:
    if not (count := _count(name, value)):
        raise InputError(f"{op} needs the option {name}, as in --{name.replace('_', '-')} 8")
    return count


def _count(name: str, value: object) -> int:
    """Parses a number of experts, which is 0 in other operations' problems."""
    return 0 if value is None or str(value).strip() in ("0", "0.0") else spelling.parse_size(name, value)


def _spelled_fusion(value: object) -> str:
    if "/" in str(value):  # between attention's two kinds of heads
        return str(attention.parse_attention(str(value), 0))
    return str(fusion.parse_fusion(value))


def _x_dtype(op: str, options: ProblemOptions) -> str:
    dtype = _given(options.dtype, spelling.parse_dtype, RULES[op].x_dtypes[0])
    if dtype not in RULES[op].x_dtypes:
        raise InputError(f"{op} takes activations in {' or '.join(RULES[op].x_dtypes)}, not {dtype}")
    return dtype


def _three(sizes: Sequence[int]) -> Sequence[int]:
    if len(sizes) != 3:
        written = quoted("x".join(map(str, sizes)))
        raise InputError(f"shape {written} has {len(sizes)} sizes, but a product needs three: MxNxK")
    return sizes


def _with_nothing_ignored(problem: Problem, options: ProblemOptions, has_dim: bool = False) -> Problem:
    """Refuses an option that the operation does not have, unless it asks for what is so anyway."""
    for name in (each.name for each in fields(options) if each.name != "op"):
        given = getattr(options, name)
        if given is None or (name == "dim" and has_dim):
            continue
        if name == "dim" or OPTION_PARSERS[name](given) != getattr(problem, name):
            raise InputError(f"{problem.op} does not take {name} {str(given).strip()[:60]}")
    return problem


def _check_sizes(*sizes: int) -> None:
    if max(sizes) > MAX_SIZE:
        raise InputError(f"M, N, K and the batch may each be at most {MAX_SIZE:,}")


def _matmul(sizes: Sequence[int], options: ProblemOptions, layout: str = "nn") -> Problem:
    dtype = _given(options.dtype, spelling.parse_dtype, "")
    scale_mode = _given(options.scale_mode, spelling.parse_scale_mode, "none")
    if dtype in _SCALED_OPERANDS or (not dtype and scale_mode != "none"):
        return _scaled_matmul(sizes, options)
    dtype = dtype or "fp16"
    if dtype not in MATMUL_OUTPUTS:
        raise InputError(f"a product cannot take {dtype} operands")
    if scale_mode != "none" or _fast_accum(options):
        raise InputError(f"scale modes and fast_accum belong to FP8 and FP4 products, not {dtype}")
    if _given(options.dtype_b, spelling.parse_dtype, dtype) != dtype:
        raise InputError("only FP8 operands may differ in type")
    # cuBLASLt's integer tensor cores need b stored as (N, K).
    layout = "nt" if dtype == "int8" else layout
    problem = _product(sizes, options, "matmul", (dtype, dtype), MATMUL_OUTPUTS[dtype], layout, "none")
    if dtype == "int8" and problem.epilogue != "none":
        raise InputError("cuBLASLt has no epilogue for int8 products")
    return problem


def _scaled_matmul(sizes: Sequence[int], options: ProblemOptions) -> Problem:
    mode = _given(options.scale_mode, spelling.parse_scale_mode, "none")
    dtype = _given(options.dtype, spelling.parse_dtype, "fp4_e2m1" if mode == "nvfp4" else "fp8_e4m3")
    # There is no e5m2 x e5m2 product, so e5m2 activations meet e4m3 weights.
    dtype_b = _given(options.dtype_b, spelling.parse_dtype, "fp8_e4m3" if dtype in FP8 else dtype)
    if mode == "none":
        mode = "nvfp4" if dtype == "fp4_e2m1" else "tensor"
    if mode not in BLOCKS:
        raise InputError(f"scaled_matmul takes the scale modes {', '.join(BLOCKS)}, not {mode}")
    allowed = ("fp4_e2m1",) if mode == "nvfp4" else FP8
    for operand in (dtype, dtype_b):
        if operand not in allowed:
            raise InputError(f"scale mode {mode} takes {' or '.join(allowed)} operands, not {operand}")
    if dtype == dtype_b == "fp8_e5m2":
        raise InputError("cuBLASLt has no e5m2 x e5m2 product: one operand must be fp8_e4m3")
    problem = _product(sizes, options, "scaled_matmul", (dtype, dtype_b), SCALED_OUTPUTS, "nt", mode)
    if problem.batch > 1 and mode != "tensor":
        raise InputError(f"a batch of scaled products takes per-tensor scales, not {mode}")
    if mode == "nvfp4" and (problem.k % 16 or problem.layout != "nt"):
        raise InputError("NVFP4 packs 16 values along K: it needs layout nt and K a multiple of 16")
    return problem


def _product(
    sizes: Sequence[int],
    options: ProblemOptions,
    op: str,
    dtypes: tuple[str, str],
    outputs: Sequence[str],
    layout: str,
    scale_mode: str,
) -> Problem:
    m, n, k = _three(sizes)
    batch = _batch(options)
    _check_sizes(m, n, k, batch)
    if options.dim is not None or _given(options.scale_layout, spelling.parse_scale_layout, "") == "tiled":
        raise InputError(f"dim belongs to cumsum and scale_layout to the nvfp4 operations, not to {op}")
    out_dtype = _given(options.out_dtype, spelling.parse_dtype, outputs[0])
    if out_dtype not in outputs:
        raise InputError(f"{dtypes[0]} products give {' or '.join(outputs)}, not {out_dtype}")
    return Problem(
        op=op,
        m=m,
        n=n,
        k=k,
        batch=batch,
        dtype=dtypes[0],
        dtype_b=dtypes[1],
        out_dtype=out_dtype,
        layout=canonical_layout(_given(options.layout, spelling.parse_layout, layout), m, n, k),
        epilogue=_given(options.epilogue, spelling.parse_epilogue, "none"),
        scale_mode=scale_mode,
        fast_accum=_fast_accum(options),
    )


def _given(value: object, parse: Callable[[object], str], default: str) -> str:
    return default if value is None else parse(value)


def _batch(options: ProblemOptions) -> int:
    return 1 if options.batch is None else spelling.parse_size("batch", options.batch)


def _fast_accum(options: ProblemOptions) -> bool:
    return options.fast_accum is not None and spelling.parse_switch("fast_accum", options.fast_accum)


def _linear_rule(format: FormatSpec, op: str) -> Rule:
    # No option spells a block format's type, or its only scale mode.
    implied = {"dtype_b": format.dtype} | (
        {} if format.scale_modes[1:] else {"scale_mode": format.scale_modes[0]}
    )
    # "fp8" and "nvfp4" alone would not say which of the format's operations is meant.
    alias = "" if op == format.op and (format.plain_op or format.has_tiles) else op.removesuffix("_linear")
    return Rule(
        partial(_quantized, format, op),
        spelling.squeeze(alias),
        x_dtypes=format.x_dtypes,
        implied=implied,
    )


def _nvfp4_rule(op: str, aliases: str) -> Rule:
    return Rule(partial(_quantized, FORMAT_SPECS["nvfp4"], op), aliases, x_dtypes=(FP4,))


RULES = {
    "matmul": Rule(_matmul, "mm bmm gemm", is_dense=True),
    "linear": Rule(partial(_matmul, layout="nt"), "gemv", layout="nt"),
    "scaled_matmul": Rule(_scaled_matmul, "scaledmm", x_dtypes=_SCALED_OPERANDS),
    "nvfp4_gemv": Rule(_nvfp4_gemv, has_tokens=False, x_dtypes=(FP4,)),
    "cumsum": Rule(_cumsum, "scan prefixsum", is_scan=True, has_tokens=False, implied={"layout": ""}),
    **{op: _linear_rule(each, op) for each in FORMAT_SPECS.values() for op in each.ops},
    "nvfp4_matmul": _nvfp4_rule("nvfp4_matmul", "nvfp4gemm"),
    "nvfp4_dual_gemm": _nvfp4_rule("nvfp4_dual_gemm", "dualgemm"),
    **{
        op: Rule(partial(_experts, op), aliases, x_dtypes=("fp16", "bf16"), has_experts=True, has_top_k=True)
        for op, aliases in ((experts.EXPERTS, "moe"), (experts.FP8_EXPERTS, ""))
    },
    "grouped_matmul": Rule(_grouped_matmul, "groupedmm", x_dtypes=("fp16", "bf16"), has_experts=True),
    "decode_attention": Rule(
        _decode_attention,
        "attention",
        has_tokens=False,
        has_heads=True,
        x_dtypes=("fp16", "bf16"),
        implied={"layout": ""},
    ),
}
# An operation -> the one that fuses its products. That never quantises x.
FUSED = {"matmul": fusion.FUSED_DENSE} | {each.ops[-1]: each.fused_op for each in FORMAT_SPECS.values()}
RULES |= {
    fused: Rule(
        partial(_fused, "linear" if single == "matmul" else single),
        x_dtypes=("fp16", "bf16"),
        implied=RULES[single].implied,
        fuses=single,
    )
    for single, fused in FUSED.items()
}
RULES[fusion.FUSED_MIXED] = Rule(
    _mixed,
    x_dtypes=("fp16", "bf16"),
    implied={"dtype_b": MIXED, "scale_mode": MIXED},
    fuses="q8_0_linear",  # whose sizes and options it takes
)
_ALIASES = {op: rule.aliases for op, rule in RULES.items()}

# For the options that are also fields of a problem.
OPTION_PARSERS: dict[str, Callable[[object], object]] = {
    "dtype": spelling.parse_dtype,
    "dtype_b": spelling.parse_dtype,
    "out_dtype": spelling.parse_dtype,
    "layout": spelling.parse_layout,
    "scale_mode": spelling.parse_scale_mode,
    "scale_layout": spelling.parse_scale_layout,
    "epilogue": spelling.parse_epilogue,
    "fast_accum": partial(spelling.parse_switch, "fast_accum"),
    "batch": partial(spelling.parse_size, "batch"),
    "fusion": _spelled_fusion,
    "experts": partial(_count, "experts"),
    "top_k": partial(_count, "top_k"),
}
