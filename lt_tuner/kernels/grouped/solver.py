"""The tile kernel for `grouped_matmul`, and with a single group for `matmul`."""

import torch

from lt_tuner.cuda.device import CLUSTER_SIZES, Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.kernels.grouped import launch as tiled
from lt_tuner.kernels.grouped.launch import GroupedProduct
from lt_tuner.problems import Problem
from lt_tuner.problems.alignment import unaligned_sizes
from lt_tuner.problems.experts import experts_in_use
from lt_tuner.problems.fusion import MOST_TILED_GELU_TOKENS
from lt_tuner.problems.limits import MAX_GROUPED_SIZE
from lt_tuner.problems.problem import GELUS, ceil_div
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings, combinations, summary_of
from lt_tuner.store.record import Config

_MOST_GEMV_ROWS = 8  # at which the GEMV is still the faster
_MOST_SPLIT_ROWS = 128  # beyond which cuBLASLt is


class GroupedSolver(KernelSolver):
    name = "tiled"
    files = (tiled.FILE,)

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        return [{"kernel": self.files, "rows": tiled.ROWS, "tokens": tiled.TOKENS}]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        rows, tokens = tiled.guess(_product(problem), gpu, experts_in_use(problem) if problem.experts else 1)
        return {"kernel": tiled.FILE, "rows": rows, "tokens": tokens}

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return tiled.kernel(
            _product(problem), gpu, settings["rows"], settings["tokens"], settings.get("split", 1)
        )

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        others = ["offsets"] if problem.experts else ["bias"] * problem.has_bias
        launch = tiled.launcher(
            _product(problem), device, self.kernel(problem, card(device.index), settings), *others
        )
        return Plan.of_launch(launch, device, summary_of(settings))


class UnalignedSolver(GroupedSolver):
    """Takes GEMMs in which only N is unaligned. cuBLASLt is as fast wherever it can write whole rows."""

    def takes(self, problem: Problem) -> bool:
        return _is_linear(problem) and unaligned_sizes(problem) == {"n"}

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        # It has no split-K, so it must fill half of a Hopper card without.
        config, product, gpu = super().default(problem, device), _product(problem), card(device.index)
        is_large = min(problem.n, problem.k) >= 256 and 2 * product.tiles(128, 128) >= gpu.sm_count
        return config if product.uses_tma(gpu) and is_large else None


class SplitKSolver(GroupedSolver):
    """Takes aligned GEMMs with few rows. It is about level with cuBLASLt, and quicker to launch."""

    name = "split_k"

    def takes(self, problem: Problem) -> bool:
        return _is_linear(problem) and problem.m <= _MOST_SPLIT_ROWS and not unaligned_sizes(problem)

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        if not gpu.has_wgmma:
            raise UnsupportedError("the tile kernel splits K only on a Hopper card")
        tokens = tuple(each for each in tiled.TOKENS if each <= _MOST_SPLIT_ROWS)
        return [{"kernel": self.files, "rows": tiled.ROWS, "tokens": tokens, "split": CLUSTER_SIZES}]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        def waves(settings: Settings) -> int:
            return ceil_div(ceil_div(problem.n, settings["rows"]), gpu.clusters_at_once(settings["split"]))

        def cost(settings: Settings) -> int:
            """In the time of one row's step, as fitted to 138 problems on an H200."""
            rows, split = settings["rows"], settings["split"]
            return int(
                waves(settings) * ceil_div(problem.k, 64 * split) * (rows + 64) + 8 * rows * (split > 1)
            )

        # Few widths, since each is compiled when it is first needed.
        tokens = next(each for each in (32, 64, 128) if problem.m <= each)
        every = combinations({**self.choices(problem, gpu)[0], "tokens": (tokens,)})
        # A cluster ends with its tile, so a second wave would start on an empty pipeline.
        fitted = (each for each in every if each["split"] == 1 or (each["rows"] < 256 and waves(each) == 1))
        return next(each for each in sorted(fitted, key=cost) if self.fits(problem, gpu, each))

    def beats_torch(self, problem: Problem) -> bool:
        return problem.activation in GELUS and _MOST_GEMV_ROWS < problem.m <= MOST_TILED_GELU_TOKENS

    def eager_default(self, problem: Problem, device: torch.device) -> Config | None:
        return self.guess(problem, card(device.index)) if problem.m > _MOST_GEMV_ROWS else None


def _is_linear(problem: Problem) -> bool:
    is_plain = problem.dtype == problem.out_dtype in ("fp16", "bf16") and problem.batch == 1
    return is_plain and problem.layout == "nt" and max(problem.m, problem.n, problem.k) <= MAX_GROUPED_SIZE


def _product(problem: Problem) -> GroupedProduct:
    return GroupedProduct(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        dtype=problem.dtype,
        groups=problem.experts or 1,
        k_major=problem.layout[1] == "t",
        activation=problem.activation,
        has_bias=problem.has_bias,
        zeroes_rest=bool(problem.experts),
    )
