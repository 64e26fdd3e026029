from collections.abc import Mapping

import torch

from lt_tuner.cuda.aside import aside
from lt_tuner.cuda.cublaslt_abi import Capability
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.problems import Problem
from lt_tuner.problems.alignment import unaligned_sizes
from lt_tuner.problems.fusion import MOST_TILED_GELU_TOKENS
from lt_tuner.problems.problem import itemsize
from lt_tuner.solvers.base import Plan, Solver, Space
from lt_tuner.solvers.cublaslt.algorithm import Fields, first_safe, from_config, to_config
from lt_tuner.solvers.cublaslt.descriptors import Strides
from lt_tuner.solvers.cublaslt.launch import Scalars
from lt_tuner.solvers.cublaslt.product import Product
from lt_tuner.solvers.cublaslt.space import AlgorithmSpace
from lt_tuner.store.record import Config

_ALIGNMENTS = [getattr(Capability, f"MIN_ALIGNMENT_{operand}_BYTES") for operand in "ABCD"]


class CublasLtSolver(Solver):
    name = "cublaslt"
    has_heuristic = True

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        """Fuses a GELU, for which torch takes a second pass. Our own kernels have the fewer rows."""
        is_plain = problem.dtype == problem.out_dtype in ("fp16", "bf16") and not unaligned_sizes(problem)
        if is_plain and problem.activation == "gelu_tanh" and problem.m > MOST_TILED_GELU_TOKENS:
            return untuned_pick(problem, device)
        return None

    def space(self, problem: Problem, device: torch.device) -> Space:
        return AlgorithmSpace(Product(problem, device))

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        return plan_of(Product(problem, device), config)

    def build_padded(
        self, problem: Problem, config: Config, device: torch.device, row_strides: Mapping[str, int]
    ) -> Plan:
        strides = Strides.dense(problem)._replace(**row_strides)
        plan = plan_of(Product(problem, device, strides=strides), config)
        # The header asks the same alignment of each row as of the first.
        if any(stride * itemsize(problem.dtype) % plan.alignment for stride in row_strides.values()):
            raise UnsupportedError(f"{plan.summary} needs rows aligned to {plan.alignment} bytes")
        return plan

    def carried_over(self, problem: Problem, config: Config, device: torch.device) -> Config:
        return from_fields(Product(problem, device), config)


def untuned_pick(problem: Problem, device: torch.device) -> Config | None:
    # Some versions' heuristic spoils a capture on its own thread.
    return aside(device, lambda: first_safe(Product(problem, device).heuristic(), problem.k))


def from_fields(product: Product, config: Config) -> Config:
    """Rebuilds a config from its fields, since its bytes hold for only one version of the library."""
    if (algo := product.checked(fields := Fields.of_config(config))) is None:
        raise UnsupportedError(f"cuBLASLt refuses {fields} for this problem")
    return to_config(algo, fields)


def plan_of(product: Product, config: Config, scalars: Scalars | None = None) -> Plan:
    algo, fields = from_config(product.library, config)
    workspace_bytes = product.workspace_bytes(algo)
    if workspace_bytes is None:
        raise UnsupportedError(f"cuBLASLt refuses {fields} for this problem")
    alignment = max(ALIGNMENT, *(product.library.capability(algo, need) for need in _ALIGNMENTS))
    launch = product.launcher(algo, workspace_bytes, scalars)
    return Plan.of_launch(launch, product.device, str(fields), workspace_bytes, alignment)
