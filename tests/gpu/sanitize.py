"""Runs every kernel under compute-sanitizer's memcheck and racecheck: `python -m tests.gpu.sanitize`."""

import os
import subprocess
import sys

import torch

from lt_tuner.cuda.device import card
from lt_tuner.ops import OPERATIONS
from tests.gpu.pinning import GPU
from tests.kernel_cases import KERNEL_CASES, REWRITES, some_configs

OURS = "regex=^(gemv_(rows|columns|mma)|nvfp4_gemv|scan_(flat|strips|walk)|clear|copy_rows)$"


def launch_all():
    cases = [(name, tuned, some_configs(name, tuned, card(0), 2)) for name, tuned in KERNEL_CASES]
    rewrite = OPERATIONS["matmul"].solvers["rewrite"]
    cases += [("rewrite", tuned, rewrite.space(tuned, GPU).first_picks()[::3]) for tuned in REWRITES]
    for name, tuned, configs in cases:
        operation = OPERATIONS[tuned.op]
        out, *operands = (
            spec.zeros(GPU) for spec in (operation.output_spec(tuned), *operation.operand_specs(tuned))
        )
        for config in configs:
            plan = operation.solvers[name].build(tuned, config, GPU)
            workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=GPU)
            plan.run(out, operands, workspace.data_ptr())
            torch.cuda.synchronize()
    print(f"ran {sum(len(configs) for _, _, configs in cases)} plans")


def main():
    # With an allocation for each tensor, memcheck knows where each ends.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", OURS]
    launcher = [sys.executable, "-c", f"from {__spec__.name} import launch_all; launch_all()"]
    runs = [
        subprocess.Popen(["compute-sanitizer", f"--tool={tool}", *options, *launcher], env=environment)
        for tool in ("memcheck", "racecheck")
    ]
    sys.exit(max(abs(run.wait()) for run in runs))


if __name__ == "__main__":
    main()
