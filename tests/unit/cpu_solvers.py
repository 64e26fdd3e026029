"""Small solvers that run on a CPU, each config right or wrong in one way, and a rig that holds them.

A plan returns what it "costs" in microseconds, and the timer reports that. The environment variable
CPU_SOLVERS carries the configs and torch's behaviour to the worker process. Its `at` holds exceptions: by M,
and then by a config's cost or "torch", another behaviour and cost. `slowdown` multiplies every cost, and
`clock` is what the rig says of its own speed. `overlap` has, by cost, what only running back to back hides.
"""

import ctypes
import json
import os
import random
import signal
import time
from dataclasses import replace
from functools import cache

import torch

from lt_tuner.errors import CacheError, UnsupportedError
from lt_tuner.ops.fused.op import FusedProduct
from lt_tuner.ops.matmul.op import Matmul
from lt_tuner.ops.product import activate
from lt_tuner.ops.scaled_matmul.op import ScaledMatmul
from lt_tuner.solvers.base import ListedSpace, Plan, Solver
from lt_tuner.store.record import Target

VARIABLE = "CPU_SOLVERS"
KIND = f"{__name__}:CpuDevice"
TARGET = Target(card="Test CPU", sm_count=1, cublaslt=130100)
TORCH_US = 100.0
WORKSPACE_BYTES = 64


_parsed = cache(json.loads)


def settings():
    return _parsed(os.environ.get(VARIABLE, "{}"))


def behaviour_at(problem, name, does, us):
    does, us = settings().get("at", {}).get(str(problem.m), {}).get(str(name), (does, us))
    return BEHAVIOURS[does], us * settings().get("slowdown", 1)


def product(problem, operands, ks=slice(None), dtype=torch.float64):
    specs = Matmul().operand_specs(problem)
    a, b = (operands[side].as_strided(specs[side].shape, specs[side].strides) for side in "ab")
    return a[..., ks].to(dtype) @ b[:, ks].to(dtype)


def finish(problem, operands, out, total):
    bias = operands.get("bias", 0)
    out.copy_(activate(total + bias, problem.activation).view(out.shape))


def right(problem, operands, out, workspace):
    finish(problem, operands, out, product(problem, operands))


def other_order(problem, operands, out, workspace):
    parts = [product(problem, operands, slice(start, None, 3), torch.float32) for start in range(3)]
    finish(problem, operands, out, sum(parts))


def as_torch(problem, operands, out, workspace):
    finish(problem, operands, out, product(problem, operands, dtype=torch.float32))


def order_by_place(problem, operands, out, workspace):
    other_order(problem, operands, out, workspace)
    first = out.view(-1, problem.n)[0].clone()
    right(problem, operands, out, workspace)
    out.view(-1, problem.n)[0] = first


def one_bit(problem, operands, out, workspace):
    right(problem, operands, out, workspace)
    out.view(-1)[-1:].view(torch.uint8)[0] ^= 1


def unwritten(problem, operands, out, workspace):
    last = out.view(-1)[-1].clone()
    right(problem, operands, out, workspace)
    out.view(-1)[-1] = last


def drops_end_of_k(problem, operands, out, workspace):
    finish(problem, operands, out, product(problem, operands, slice(0, problem.k - 1)))


def sums_in_16_bits(problem, operands, out, workspace):
    halves = [slice(0, problem.k // 2), slice(problem.k // 2, None)]
    finish(problem, operands, out, sum(product(problem, operands, half).to(out.dtype) for half in halves))


def rounds_operands(problem, operands, out, workspace):
    right(problem, {**operands, "a": operands["a"].bfloat16().to(operands["a"].dtype)}, out, workspace)


def unrepeatable(problem, operands, out, workspace):
    total = product(problem, operands)
    jitter = 0 if torch.equal(total, total.float().double()) else random.uniform(-1e-6, 1e-6)
    finish(problem, operands, out, total + jitter)


def overruns_output(problem, operands, out, workspace):
    right(problem, operands, out, workspace)
    ctypes.memset(out.data_ptr() + out.nbytes, 0, 1)


def overruns_workspace(problem, operands, out, workspace):
    right(problem, operands, out, workspace)
    ctypes.memset(workspace, 0, WORKSPACE_BYTES + 1)


def trusts_workspace(problem, operands, out, workspace):
    finish(problem, operands, out, product(problem, operands) + ctypes.c_float.from_address(workspace).value)


def fails_to_launch(problem, operands, out, workspace):
    raise UnsupportedError("no such kernel")


def crashes(problem, operands, out, workspace):
    os.kill(os.getpid(), signal.SIGKILL)


def presses_ctrl_c(problem, operands, out, workspace):
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)


def hangs(problem, operands, out, workspace):
    time.sleep(600)


BEHAVIOURS = {
    function.__name__: function
    for function in (
        right, other_order, one_bit, unwritten, drops_end_of_k, sums_in_16_bits, rounds_operands,
        unrepeatable, overruns_output, overruns_workspace, trusts_workspace, fails_to_launch, crashes, hangs,
        as_torch, order_by_place, presses_ctrl_c,
    )
}  # fmt: skip


class CpuSolver(Solver):
    name = "cpu"
    has_heuristic = True

    @property
    def version(self):
        return settings().get("version", "1")

    def space(self, problem, device):
        if problem.m in settings().get("refuses_m", []):
            raise UnsupportedError("the CPU solver has nothing for this M")
        names = ("does", "us", "workspace")
        return ListedSpace([dict(zip(names, each, strict=False)) for each in settings().get("configs", [])])

    def carried_over(self, problem, config, device):
        if config["us"] in settings().get("gone", []):
            raise UnsupportedError("no such algorithm")
        return config

    def build(self, problem, config, device):
        if config.get("does") not in BEHAVIOURS:
            raise CacheError("no such behaviour")
        behave, us = behaviour_at(problem, config["us"], config["does"], config["us"])

        def run(out, operands, workspace):
            behave(problem, operands, out, workspace)
            return us

        workspace_bytes = WORKSPACE_BYTES if "workspace" in config["does"] else config.get("workspace", 0)
        return Plan(run, config["does"], workspace_bytes)

    def build_padded(self, problem, config, device, row_strides):
        """As a kernel would, it trusts `row_strides` and not the tensors' own."""
        if settings().get("dense_only"):
            return super().build_padded(problem, config, device, row_strides)
        plan, specs = self.build(problem, config, device), Matmul().operand_specs(problem)

        def run(out, operands, workspace):
            for name, stride in row_strides.items():
                inner = (stride, 1) if specs[name].strides[-1] == 1 else (1, stride)
                seen = operands[name].as_strided(specs[name].shape, (0, *inner))
                operands = {**operands, name: specs[name].conform(seen)}
            return plan.run(out, operands, workspace)

        return replace(plan, run=run)


class CpuMatmul(Matmul):
    def __init__(self):
        super().__init__([CpuSolver()])

    def through_torch(self, problem, operands, out):
        behave, us = behaviour_at(problem, "torch", settings().get("torch", "right"), TORCH_US)
        behave(problem, operands, out, 0)
        return us


class CostTimer:
    def __init__(self):
        self._random = random.Random(0)

    def screen(self, launch, count):
        return launch() * (1 + settings().get("noise", 0) * self._random.gauss(0, 1))

    def sampler(self, launch, count):
        cost = launch()
        return lambda keep_alive=launch: self.screen(lambda: cost, count)

    def sampler_after_kernel(self, launch, count):
        return self.sampler(
            lambda: (cost := launch()) + settings().get("overlap", {}).get(str(cost), 0), count
        )

    def host_us(self, launch, count):
        launch()
        return 10.0


class CpuProbe:
    compute_capability = None

    def rest(self):
        pass

    def pause(self, seconds):
        pass

    def read_gb_s(self):
        return None

    def tflop_s(self, dtype):
        return None

    def clock_mhz(self):
        return settings().get("clock", 1000)


class CpuFused(FusedProduct):
    def __init__(self):
        super().__init__("fused_linear", [Matmul()])
        self.solvers = {"torch": self.solvers["torch"]}

    def through_torch(self, problem, operands, out):
        super().through_torch(problem, operands, out)
        return TORCH_US


class CpuDevice:
    cache_bytes = 0

    def __init__(self, index=0):
        self.torch_device = torch.device("cpu")
        self.target = TARGET.model_copy(update=settings().get("target", {}))
        self.probe = CpuProbe()
        self.timer = CostTimer()
        self.operations = {
            "matmul": CpuMatmul(),
            "scaled_matmul": ScaledMatmul(()),
            "fused_linear": CpuFused(),
        }

    def finish(self):
        pass

    def peak_bytes(self):
        return 0

    def reclaim(self):
        return 2**30
