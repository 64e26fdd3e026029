"""The host's side of fp8_operands.cu: what cuBLASLt is asked, and the launch that makes its operands."""

from dataclasses import replace

import torch

from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.formats.fp8.scale_grid import grid_specs
from lt_tuner.formats.spec import Spec, regions
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.problems.problem import FP8, Problem, ceil_div, itemsize, round_up
from lt_tuner.problems.scale_modes import BLOCKWISE, grid_shapes
from lt_tuner.solvers.base import Bindings, Plan

FILE = "fp8_operands"
ROW_MULTIPLE = 4  # that M must be under block scales
_MOST_THREADS, _SCALE_THREADS = 1024, 256


def library_problem(problem: Problem) -> Problem:
    """Returns the problem that cuBLASLt solves once the operands are rewritten."""
    if problem.dtype not in FP8:
        # A quantised x has a scale for each row at least, and cuBLASLt then wants the same of the weights.
        mode = "row" if problem.scale_mode == "tensor" else problem.scale_mode
        problem = replace(problem, dtype="fp8_e4m3", scale_mode=mode)
    return problem.at(round_up(problem.m, ROW_MULTIPLE)) if problem.scale_mode in BLOCKWISE else problem


def rewritten(problem: Problem, bindings: Bindings) -> dict[str, int]:
    """Returns the bytes of each operand that cuBLASLt cannot take as it is."""
    inner, given = library_problem(problem), grid_specs(problem)
    codes = {"a": inner.m * inner.k} if (inner.m, inner.dtype) != (problem.m, problem.dtype) else {}
    return codes | {
        name: spec.nbytes
        for name, spec in grid_specs(inner).items()
        if name in bindings.specs or given.get(name) != spec
    }


def kernel(problem: Problem, bindings: Bindings) -> Kernel:
    inner, quantizes = library_problem(problem), problem.dtype not in FP8
    arguments = Arguments(problem, bindings)
    real = grid_shapes(inner.scale_mode, (problem.m, problem.n, problem.k))
    padded = [_padded(*each) for each in zip(grid_specs(inner).values(), real, strict=True)]
    if "a" in rewritten(problem, bindings):
        blocks, threads = inner.m, min(_MOST_THREADS, round_up(inner.k // 16, 32))
    else:
        scales = max(each["rows"] * each["steps"] for each in padded)
        blocks, threads = ceil_div(scales, _SCALE_THREADS), _SCALE_THREADS
    return Kernel(
        Variant.of(
            FILE,
            IN=problem.dtype if quantizes else "fp8",
            BLOCKWISE=inner.scale_mode in BLOCKWISE,
            POWERS=False,
            ROWS=1,
        ),
        blocks,
        threads,
        constants={
            "m": problem.m,
            "k": problem.k,
            "grid_a": arguments.grid("scale_a"),
            "grid_b": arguments.grid("scale_b"),
            "padded_a": padded[0],
            "padded_b": padded[1],
        },
    )


def rounding_kernel(m: int, k: int, dtype: str) -> Kernel:
    """Returns the launch that only quantises x, under a power of two for each step. Those are (steps, M)."""
    padded = dict.fromkeys(("rows", "steps", "real_rows", "real_steps", "down"), 0) | {"along": m}
    threads = min(_MOST_THREADS, round_up(k // 16, 32))
    rows = 4 if 4 * threads <= _MOST_THREADS else 1  # small blocks would wait to be started
    return Kernel(
        Variant.of(FILE, IN=dtype, BLOCKWISE=True, POWERS=True, ROWS=rows),
        blocks=ceil_div(m, rows),
        threads=rows * threads,
        constants={"m": m, "k": k, "padded_a": padded, **dict.fromkeys(("grid_a", "grid_b", "padded_b"))},
    )


def plan_around(product: Plan, problem: Problem, device: torch.device, bindings: Bindings) -> Plan:
    """Puts the rewrite before `product`, the library's plan, whose rows past M land in spare bytes."""
    if not (sizes := rewritten(problem, bindings)):
        return product
    fields = "new_a", "new_scale_a", "new_scale_b", "a", "scale_a", "scale_b"
    rewrite, multiply = kernel(problem, bindings).launcher(device, *fields), product.launch_on_parts()
    _, *starts, workspace_bytes = regions((product.workspace_bytes, *sizes.values()))
    places = dict(zip(sizes, starts, strict=True))
    at_a, at_scale_a, at_scale_b = (places.get(name) for name in ("a", "scale_a", "scale_b"))
    lacking = [] if problem.dtype in FP8 else [0]  # x has no scales yet

    def launch(stream: int, workspace: int, out: int, a: int, b: int, *others: int) -> None:
        scale_a, scale_b, *bias = (*lacking, *others)
        new_a = 0 if at_a is None else workspace + at_a
        new_scale_a = 0 if at_scale_a is None else workspace + at_scale_a
        new_scale_b = 0 if at_scale_b is None else workspace + at_scale_b
        rewrite(stream, new_a, new_scale_a, new_scale_b, a, scale_a, scale_b)
        multiply(stream, workspace, out, new_a or a, b, new_scale_a or scale_a, new_scale_b or scale_b, *bias)

    summary = f"quantise x, then {product.summary}" if lacking else product.summary
    spare_bytes = (library_problem(problem).m - problem.m) * problem.n * itemsize(problem.out_dtype)
    return replace(Plan.of_launch(launch, device, summary, workspace_bytes), spare_bytes=spare_bytes)


def _padded(spec: Spec, real: tuple[int, int]) -> dict[str, int]:
    (rows, steps), (down, along) = spec.shape, spec.strides
    sizes = {"rows": rows, "steps": max(steps, down), "real_rows": real[0], "real_steps": real[1]}
    return {**sizes, "down": down, "along": along}
