"""The log that cuBLASLt writes at CUBLASLT_LOG_LEVEL=2 and above."""

import re
from collections import Counter
from collections.abc import Iterable

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions
from lt_tuner.problems.problem import EPILOGUES
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.operands import Matrix, known_dtype, problem_of
from lt_tuner.workloads.text import count_lines, line_blocks

IF_EMPTY = "it has no Trace line of a product that can be tuned; log with CUBLASLT_LOG_LEVEL=2"

_START = rb"\[trace\]\[cublaslt[a-z]*matmul\]"
_CALL = re.compile(
    _START + rb" +a=\w+ +adesc=\[([^]]*)\] +b=\w+ +bdesc=\[([^]]*)\] +c=\w+ +cdesc=\[[^]]*\]"
    rb" +d=\w+ +ddesc=\[([^]]*)\] +computedesc=\[([^][\n]*(?:\[[^][\n]*\][^][\n]*)*)\]"
)
_ADDRESS = re.compile(rb"=0x[1-9a-f]\w*")
_ATTRIBUTE = re.compile(r"\b(\w+)=([^\s\[\]]+)")
_MOST_WAITING_BYTES = 2**21
_TYPES = {
    "r_16f": "fp16",
    "r_16bf": "bf16",
    "r_32f": "fp32",
    "r_8f_e4m3": "fp8_e4m3",
    "r_8f_e5m2": "fp8_e5m2",
    "r_4f_e2m1": "fp4_e2m1",
    "r_8i": "int8",
    "r_32i": "int32",
}
# Not the aux forms, which also keep values for a backward pass.
_EPILOGUES = {each.cublaslt.lower() for each in EPILOGUES.values() if each.cublaslt}
# The library's modes for our a and our b -> ours.
_SCALE_MODES = {
    ("scalar_32f", "scalar_32f"): None,
    ("outer_vec_32f", "outer_vec_32f"): "row",
    ("vec128_32f", "vec128_32f"): "1x128",
    ("vec128_32f", "blk128x128_32f"): "128x128",
    ("vec32_ue8m0", "vec32_ue8m0"): "mxfp8",
    ("vec16_ue4m3", "vec16_ue4m3"): "nvfp4",
}


def is_in(text: bytes) -> bool:
    return b"][cublaslt" in text


def read(blocks: Iterable[bytes], options: ProblemOptions, findings: Findings) -> None:
    # A log says everything about its calls, so `options` have nothing to fill in.
    calls: Counter[bytes] = Counter()
    for block in line_blocks(blocks):
        found = _CALL.findall(block)
        calls.update(_ADDRESS.sub(b"=set", b"\n".join(descriptors)) for descriptors in found)
        # A line that is cut short runs into the next, so there may be more starts than lines.
        findings.skip_damaged("line", len(re.findall(_START, block)) - len(found))
        findings.skip_other_output(count_lines(block) - len(re.findall(_START + rb".*", block)))
        if sum(map(len, calls)) > _MOST_WAITING_BYTES:
            _add_calls(calls, findings)
    _add_calls(calls, findings)


def _add_calls(calls: Counter[bytes], findings: Findings) -> None:
    """Parses each distinct call once, adds it to the findings, and empties the counter."""
    for call, count in calls.items():
        try:
            problem = _problem(*(dict(_ATTRIBUTE.findall(part)) for part in call.decode().split("\n", 3)))
        except InputError as error:
            findings.refuse("call", error, count)
        except (KeyError, ValueError):
            findings.skip_damaged("line", count)
        else:
            findings.add(problem, count)
    calls.clear()


def _problem(
    first: dict[str, str], second: dict[str, str], out: dict[str, str], operation: dict[str, str]
) -> Problem:
    a = _matrix(first).transposed(operation.get("transa", "op_n") != "op_n")
    b = _matrix(second).transposed(operation.get("transb", "op_n") != "op_n")
    result = _matrix(out)
    if (result.rows, result.columns) != (a.rows, b.columns):
        raise InputError("sizes that do not match")
    modes = operation.get("ascalemode", "scalar_32f"), operation.get("bscalemode", "scalar_32f")
    if out.get("order") != "order_row":
        # Our output is row-major, so ours is the transposed product, B.T @ A.T.
        a, b, modes = b.transposed(), a.transposed(), (modes[1], modes[0])
    if modes not in _SCALE_MODES:
        raise InputError(f"scale modes {' and '.join(modes).upper()}")
    compute = operation["computetype"]
    if a.dtype == b.dtype == "fp32" and "_fast_" in compute:
        if not compute.endswith("tf32"):
            raise InputError(f"fp32 with {compute.upper()}")
        a, b = a._replace(dtype="tf32"), b._replace(dtype="tf32")
    epilogue = operation.get("epilogue", "default").removeprefix("epilogue_")
    if epilogue not in _EPILOGUES:
        raise InputError(f"epilogue {epilogue.upper()}")
    is_fast = operation.get("fastaccumulationflag", "0") not in ("0", "false")
    options = ProblemOptions(
        out_dtype=result.dtype,
        epilogue=None if epilogue == "default" else epilogue,
        scale_mode=_SCALE_MODES[modes],
        fast_accum=is_fast and a.dtype.startswith("fp8"),
    )
    return problem_of(a, b, options)


def _matrix(layout: dict[str, str]) -> Matrix:
    rows, columns, ld = (int(layout[name]) for name in ("rows", "cols", "ld"))
    order = layout.get("order", "order_col")
    if order not in ("order_col", "order_row"):
        raise InputError(order.upper())
    dtype, batch = known_dtype(layout["type"], _TYPES), int(layout.get("batchcount", 1))
    strides = (ld, 1) if order == "order_row" else (1, ld)
    # A batch of pointers has no stride.
    offset = None if "pointer" in layout.get("batchmode", "") else int(layout.get("stridedbatchoffset", 0))
    return Matrix(dtype, rows, columns, *strides, batch=batch, batch_stride=offset)
