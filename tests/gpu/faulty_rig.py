"""The real rig, with one more solver: its candidates fault or hang on the GPU."""

import torch

from lt_tuner.ops.matmul import Matmul
from lt_tuner.solvers.base import Listed, Plan, Solver
from lt_tuner.solvers.cublaslt import CublasLtSolver
from lt_tuner.tuning.rig import GpuRig

RIG = f"{__name__}:FaultyRig"


class FaultySolver(Solver):
    name = "faulty"

    def space(self, problem, device):
        return Listed([{"does": "fault"}, {"does": "hang"}], always=2)

    def build(self, problem, config, device):
        def run(out, operands, workspace):
            if config["does"] == "fault":
                torch._assert_async(torch.zeros(1, device=device))
            else:
                torch.cuda._sleep(20 * 10**9)

        return Plan(run, config["does"])


class FaultyRig(GpuRig):
    def __init__(self, index):
        super().__init__(index)
        self.operations = {"matmul": Matmul([FaultySolver(), CublasLtSolver()])}
