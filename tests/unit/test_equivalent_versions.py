"""Released records that promise bits still hit while their kernels compile to the same machine code."""

import pytest

from lt_tuner.ops import OPERATIONS
from lt_tuner.store.equivalent_versions import EQUIVALENT_VERSIONS
from lt_tuner.tuning.messages import Finding, Verdict, with_advice
from tests.unit.test_lasting_records import changed
from tests.unit.test_store import LINEAR, record_for

# The operation, the solver, and that solver's version in the first release.
RELEASED = [
    *((op, "four_bit", "1-4b5edea40a6a") for op in ("q4k_linear", "q6k_linear", "nvfp4_linear")),
    *((op, "four_bit", "1-4b5edea40a6a") for op in ("nvfp4_matmul", "nvfp4_dual_gemm")),
    *((f"fused_{name}_linear", "four_bit", "1-9238bf518b02") for name in ("q4k", "q6k", "nvfp4")),
    *((op, "fp8", "1-4b5edea40a6a") for op in ("fp8_linear", "w8a16_linear", "scaled_matmul")),
    ("fused_fp8_linear", "fp8", "1-9238bf518b02"),
    ("fp8_linear", "cublaslt", "1-99c3afd0102e"),
    ("experts", "experts", "1-76d22dc84157"),
    *((op, "tiled", "1-76e7ca36409f") for op in ("matmul", "grouped_matmul")),
    *((op, "gemv", "1-dfa957b094fb") for op in ("matmul", "fused_linear")),
    ("matmul", "rewrite", "1-1-668bece42d37"),
    ("nvfp4_gemv", "nvfp4_gemv", "1-4b172649060e"),
    ("cumsum", "scan", "1-5c5c4ec67f9a"),
]


def promising_bits(solver, version):
    return changed(record_for(LINEAR), {"match_torch": True}, solver=solver, solver_version=version)


@pytest.mark.parametrize(("op", "solver", "released"), RELEASED)
def test_a_released_promise_of_bits_holds_until_its_kernel_is_edited(op, solver, released):
    record, finding = promising_bits(solver, released), Finding(Verdict.OK, "")
    current = OPERATIONS[op].solvers[solver].version
    edited = current[:-12] + "0" * 12
    assert OPERATIONS[op].solver_of(record) is OPERATIONS[op].solvers[solver]
    assert with_advice(finding, record, current) == finding
    assert not record.fits_version(edited)
    assert "has been edited" in with_advice(finding, record, edited).detail


def test_a_row_serves_only_its_own_solver_and_one_direction():
    for solver, released, current in EQUIVALENT_VERSIONS:
        assert not promising_bits("attention", released).fits_version(current)
        assert not promising_bits(solver, current).fits_version(released)


def test_no_row_has_lapsed():
    current = {(name, each.version) for op in OPERATIONS.values() for name, each in op.solvers.items()}
    assert {(solver, version) for solver, _, version in EQUIVALENT_VERSIONS} <= current
