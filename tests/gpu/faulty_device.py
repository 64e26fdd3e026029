"""The real rig, with one more solver: its candidates fault or hang on the GPU."""

import torch

from lt_tuner.ops.matmul.op import Matmul
from lt_tuner.solvers.base import ListedSpace, Plan, Solver
from lt_tuner.solvers.cublaslt.solver import CublasLtSolver
from lt_tuner.tuning.worker.device import Device

KIND = f"{__name__}:FaultyDevice"


class FaultySolver(Solver):
    name = "faulty"

    def space(self, problem, device):
        return ListedSpace([{"does": "fault"}, {"does": "hang"}], always=2)

    def build(self, problem, config, device):
        def run(out, operands, workspace):
            if config["does"] == "fault":
                torch._assert_async(torch.zeros(1, device=device))
            else:
                torch.cuda._sleep(20 * 10**9)

        return Plan(run, config["does"])


class FaultyDevice(Device):
    def __init__(self, index):
        super().__init__(index)
        self.operations = {"matmul": Matmul([FaultySolver(), CublasLtSolver()])}
