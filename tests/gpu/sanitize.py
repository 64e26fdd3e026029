"""Runs every kernel under compute-sanitizer's memcheck and racecheck: `python -m tests.gpu.sanitize`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import torch

from lt_tuner.cuda.device import card
from lt_tuner.cuda.nvrtc import source_files
from lt_tuner.formats.table import format_of
from lt_tuner.kernels.fp8_cublaslt.fp8_operands import plan_around
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.experts.router import SCORINGS, Tail, choose_experts
from lt_tuner.ops.matmul.rewrites.solver import RewriteSolver
from lt_tuner.solvers.base import Bindings, ListedSpace, Plan, Solver
from tests.fused_data import NEW_LENGTHS, fused_case
from tests.gpu.pinning import GPU
from tests.kernel_cases import (
    ATTENTION,
    EVERY_FORMAT,
    EXPERTS,
    FEW_ROWS,
    FOUR_BIT,
    FP8,
    FP8_OPERANDS,
    FUSED,
    GEMV,
    GROUPED,
    NVFP4,
    PLANES,
    QUANTIZED_EXPERTS,
    REWRITES,
    SCAN,
    WIDE,
    some_configs,
)

OURS = f"regex=^({'|'.join(path.stem for path in source_files().values() if path.suffix == '.cu')})$"
TOOLS = ("memcheck", "racecheck")
_DECODING = [each for each in EVERY_FORMAT if format_of(each).solver == "decoding"]
# Each runs in a process of its own, since a fault ends it.
GROUPS = [
    ("gemv", GEMV),
    ("nvfp4_gemv", NVFP4),
    *(("scan", SCAN[at::3]) for at in range(3)),
    *(("four_bit", FOUR_BIT[at::3]) for at in range(3)),
    *(("fp8", FP8[at::3]) for at in range(3)),
    ("fp8_operands", FP8_OPERANDS),
    *FUSED.items(),
    *WIDE.items(),
    *(("decoding", _DECODING[at::4]) for at in range(4)),
    *(("experts", EXPERTS[at::2]) for at in range(2)),
    *(("experts", QUANTIZED_EXPERTS[at::3]) for at in range(3)),
    ("tiled", GROUPED),
    ("split_k", FEW_ROWS),
    ("planes", PLANES),
    ("choose_experts", [(1, 128), (77, 40), (301, 1024)]),
    ("rewrite", REWRITES),
    ("new_lengths", NEW_LENGTHS),
    *(("attention", ATTENTION[at::3]) for at in range(3)),
]


class NoProducts(Solver):
    """Leaves a plan only our own launches: racecheck has failed internally with cuBLASLt among them."""

    name = "none"

    def space(self, problem, device):
        return ListedSpace([{}])

    def build(self, problem, config, device):
        return Plan.of_launch(lambda *addresses: None, device, self.name)


def plans_of(name, tuned):
    if name == "fp8_operands":
        return [plan_around(NoProducts().build(tuned, {}, GPU), tuned, GPU, Bindings())]
    if name == "rewrite":
        solver = RewriteSolver(NoProducts())
        configs = solver.space(tuned, GPU).first_picks()
    else:
        solver, configs = OPERATIONS[tuned.op].solvers[name], some_configs(name, tuned, card(0), 2)
    return (solver.build(tuned, config, GPU) for config in configs)


def choose_all(shapes):
    for shape, scoring in product(shapes, SCORINGS):
        tail = Tail(scoring, torch.float32, 6, scoring == "none", 0.0, 1.0, torch.bfloat16)
        print(f"{shape}: {tail}", flush=True)
        choose_experts(torch.randn(shape, device=GPU), torch.randn(shape[1], device=GPU), tail)
        torch.cuda.synchronize()


def call_at_new_lengths(cases):
    for kinds, fusion, k, m in cases:
        print(f"{kinds} {fusion} {k} {m}", flush=True)
        whole = fused_case(kinds, fusion, (m,), k, device=GPU)
        whole.run()
        whole.first(m - 3).check()


def launch_all(name, problems):
    for tuned in problems:
        operation = OPERATIONS[tuned.op]
        out, operands = operation.output_spec(tuned).zeros(GPU), operation.zeros(tuned, GPU)
        if tuned.experts:  # whose routing decides what is read and written
            operation.gates(tuned)[2].fill(operands, torch.Generator(GPU))
        if name == "planes":  # whose inf is repaired
            operation.gates(tuned)[-2].fill(operands, torch.Generator(GPU))
        if name == "attention":  # whose lengths and masks do
            operation.gates(tuned)[1].fill(operands, torch.Generator(GPU))
        for plan in plans_of(name, tuned):
            print(f"{tuned}: {plan.summary}", flush=True)
            workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=GPU)
            plan.run(out, operands, workspace.data_ptr())
            torch.cuda.synchronize()


def passes(tool, group):
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", "--kernel-name", OURS]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-m", __spec__.name, str(group)],
        # With an allocation for each tensor, memcheck knows where each ends.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines = done.stdout.splitlines()
    plans = sum(not line.startswith("=") for line in lines)
    print(
        done.stdout if done.returncode else f"{tool}, {GROUPS[group][0]}, {plans} plans {lines[-1]}",
        flush=True,
    )
    return not done.returncode


if __name__ == "__main__":
    if len(sys.argv) > 1:
        name, cases = GROUPS[int(sys.argv[1])]
        own = {"choose_experts": choose_all, "new_lengths": call_at_new_lengths}
        own[name](cases) if name in own else launch_all(name, cases)
    else:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(lambda run: passes(*run), product(TOOLS, range(len(GROUPS)))))
        sys.exit(not all(results))
