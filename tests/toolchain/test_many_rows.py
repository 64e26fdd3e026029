"""The plans for many rows, on CPU memory. A stand-in for cublasLtMatmul obeys the real descriptors."""

import ctypes
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from lt_tuner.cuda import streams
from lt_tuner.cuda.cublaslt_abi import Algo, DataType, MatmulAttribute, Status
from lt_tuner.errors import CacheError, CudaError, UnsupportedError
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.fused import many_rows
from lt_tuner.ops.verify import Verifier
from lt_tuner.solvers import base
from lt_tuner.solvers.base import ListedSpace
from lt_tuner.solvers.cublaslt import product, solver
from lt_tuner.solvers.cublaslt.algorithm import Fields
from lt_tuner.tuning.worker.buffers import Buffers
from tests.helpers import problem
from tests.kernel_cases import HOPPER, MANY_ROWS
from tests.toolchain.read_back import Layout, read, read_layout
from tests.toolchain.test_launch import STREAM, watched

CPU = torch.device("cpu")
OPERATION = OPERATIONS["fused_linear"]
SOLVER = OPERATION.solvers["many_rows"]
WORKSPACE_BYTES = 100
PAIR = problem("17x48x64", op="fused_linear", fusion="24+24")


def matrices(library, address, layout):
    """Each transposed, since the library is column-major."""
    names = (
        Layout.TYPE,
        Layout.BATCH_COUNT,
        Layout.ROWS,
        Layout.COLS,
        Layout.LD,
        Layout.STRIDED_BATCH_OFFSET,
    )
    kind, batch, rows, columns, ld, step = read_layout(library, layout, *names)
    span = (batch - 1) * step + (columns - 1) * ld + rows
    return values(address, span, kind).as_strided((batch, columns, rows), (step, ld, 1))


def values(address, length, kind):
    dtype = {DataType.R_16F: torch.float16, DataType.R_32F: torch.float32}.get(kind, torch.bfloat16)
    return torch.frombuffer((ctypes.c_byte * (length * dtype.itemsize)).from_address(address), dtype=dtype)


@pytest.fixture
def gpu(library, monkeypatch):
    """Its `log` has the launches, as (stream, batch, workspace), and the waits, as (earlier, later)."""
    gpu = SimpleNamespace(log=[], card=HOPPER, version=130100, fails_on=None, takes=lambda distance: True)
    handles, recorded = count(1), {}

    def matmul(_, operation, alpha, b, b_layout, a, a_layout, beta, c, c_layout, d, d_layout, *rest):
        _, workspace, size, stream = rest
        if stream == gpu.fails_on:
            return Status.EXECUTION_FAILED
        x, out = matrices(library, a, a_layout), matrices(library, d, d_layout)
        total = (
            ctypes.c_float.from_address(alpha).value * x.double() @ matrices(library, b, b_layout).double().mT
        )
        if factor := ctypes.c_float.from_address(beta).value:
            total += factor * matrices(library, c, c_layout)
        if bias := read(library, "MatmulDesc", operation, MatmulAttribute.BIAS_POINTER):
            total += values(bias, out.shape[-1], *read_layout(library, d_layout, Layout.TYPE))
        out.copy_(total)
        ctypes.memset(workspace, 0, size)
        gpu.log.append((stream, len(out), workspace))
        return 0

    def workspace_bytes(self, algo):
        (distance,) = read_layout(library, self._descriptors.b.address, Layout.STRIDED_BATCH_OFFSET)
        return WORKSPACE_BYTES if gpu.takes(distance) else None

    def driver(name, *arguments):
        if name == "cuEventRecord":
            recorded[arguments[0]] = arguments[1]
        elif name == "cuStreamWaitEvent":
            gpu.log.append((recorded[arguments[1]], arguments[0]))
        return next(handles)

    stand_in = watched(library, matmul)
    stand_in.capability = lambda algo, need: 16
    monkeypatch.setattr(many_rows, "cublaslt", lambda: gpu)
    for module in (product, many_rows):
        monkeypatch.setattr(module, "card", lambda index: gpu.card)
    monkeypatch.setattr(product, "cublaslt", lambda: stand_in)
    monkeypatch.setattr(product, "_handle", lambda index: SimpleNamespace(address=1))
    monkeypatch.setattr(product.Product, "workspace_bytes", workspace_bytes)
    monkeypatch.setattr(solver, "from_config", lambda library, config: (Algo(), Fields(config["id"])))
    monkeypatch.setattr(many_rows, "AlgorithmSpace", lambda *_: ListedSpace([{"id": 0}, {"id": 1}], always=2))
    monkeypatch.setattr(base, "current_stream", lambda index: STREAM)
    monkeypatch.setattr(streams, "call", driver)
    monkeypatch.setattr(streams, "current_context", lambda: 1)
    monkeypatch.setattr(streams, "_side", cache(streams._side.__wrapped__))
    return gpu


def ways(tuned):
    return {config["way"]: config for config in SOLVER.space(tuned, CPU).first_picks()}


def launches(gpu):
    found = [each for each in gpu.log if len(each) == 3]
    gpu.log.clear()
    return found


@pytest.mark.parametrize(("tuned", "offered"), MANY_ROWS.items(), ids=str)
def test_each_way_passes_every_gate(gpu, tuned, offered):
    verifier = Verifier(tuned, OPERATION, CPU)
    plans = {way: SOLVER.build(tuned, config, CPU) for way, config in ways(tuned).items()}
    assert list(plans) == offered.split()
    for gate in verifier.gates:
        assert {way: verifier.check(plan, gate) for way, plan in plans.items()} == dict.fromkeys(plans)


def test_the_gates_see_a_pair_as_a_batch_and_apart_and_timing_sees_a_batch(gpu):
    plan, verifier = SOLVER.build(PAIR, ways(PAIR)["batch"], CPU), Verifier(PAIR, OPERATION, CPU)
    for gate in verifier.gates:
        assert verifier.check(plan, gate) is None
        assert [batch for _, batch, _ in launches(gpu)] == ([1, 1] if gate.name == "reversed" else [2])
    buffers = Buffers(verifier, cache_bytes=2**13)
    launch = buffers.launcher(plan, buffers.operands)
    for _ in range(buffers.copies):
        launch()
    assert [batch for _, batch, _ in launches(gpu)] == [2] * 4


def test_a_pair_runs_apart_at_a_distance_that_the_library_refuses(gpu):
    plan = SOLVER.build(PAIR, ways(PAIR)["batch"], CPU)
    gpu.takes, verifier = lambda distance: False, Verifier(PAIR, OPERATION, CPU)
    assert verifier.check(plan, verifier.gates[0]) is None
    assert [batch for _, batch, _ in launches(gpu)] == [1, 1]


def test_concurrent_launches_share_no_workspace_and_are_joined_even_after_a_failure(gpu):
    plan, verifier = SOLVER.build(PAIR, ways(PAIR)["concurrent"], CPU), Verifier(PAIR, OPERATION, CPU)
    verifier.run(plan, verifier.operands)
    fork, (first, _, workspace), (side, _, other_workspace), join = gpu.log
    assert (first, fork, join) == (STREAM, (STREAM, side), (side, STREAM))
    assert (side != STREAM, other_workspace - workspace) == (True, 256)
    gpu.fails_on, gpu.log = side, []
    with pytest.raises(CudaError):
        verifier.run(plan, verifier.operands)
    assert gpu.log[-1] == join


def test_each_stream_has_a_side_stream_of_its_own(gpu):
    seen = []
    launch = streams.side_by_side([seen.append] * 2, CPU)
    for stream in (STREAM, 0, STREAM):
        launch(stream)
    assert (len(set(seen)), seen[:2]) == (4, seen[4:])


def test_nothing_is_concurrent_where_the_library_is_then_wrong(gpu):
    stored = ways(PAIR)["concurrent"]
    gpu.card = SimpleNamespace(capability=(10, 0))
    assert list(ways(PAIR)) == ["in_turn"]
    with pytest.raises(CacheError):
        SOLVER.build(PAIR, stored, CPU)


def test_untuned_siblings_run_side_by_side_with_picks_that_need_no_gates(gpu, monkeypatch):
    uneven, in_16_bits, whole = Fields(1, split_k=3), Fields(2, split_k=2), Fields(3)
    picks = [(Algo(), each) for each in (uneven, in_16_bits, whole)]
    monkeypatch.setattr(product.Product, "heuristic", lambda self: picks)
    monkeypatch.setattr(solver, "aside", lambda device, work: work())
    config = SOLVER.default(PAIR, CPU)
    assert (config["way"], [each["id"] for each in config["parts"]]) == ("concurrent", [3])
    assert SOLVER.default(PAIR.at(257), CPU) == config
    assert SOLVER.default(problem("257x8192x64", op="fused_linear", fusion="4096+4096"), CPU) is None
    assert (
        SOLVER.default(problem("257x8192x64", op="fused_linear", fusion="residual"), CPU)["way"]
        == "residual_as_c"
    )
    picks.pop()
    assert SOLVER.default(PAIR, CPU) is None


def test_neighbours_change_one_part_and_keep_the_way(gpu):
    tuned = problem("17x48x64", op="fused_linear", fusion="8+16+24")
    start = {"way": "concurrent", "parts": [{"id": 7}] * 3}
    found = list(SOLVER.space(tuned, CPU).neighbours(start))
    assert {each["way"] for each in found} == {"concurrent"}
    assert [[part["id"] for part in each["parts"]] for each in found] == [
        [7, 0, 7],
        [7, 1, 7],
        [7, 7, 0],
        [7, 7, 1],
    ]


@pytest.mark.parametrize(
    "change", [{"way": "residual_as_c"}, {"way": []}, {"parts": []}, {"parts": [1]}], ids=str
)
def test_an_edited_config_is_refused(gpu, change):
    with pytest.raises(CacheError):
        SOLVER.build(PAIR, {**ways(PAIR)["batch"], **change}, CPU)


def test_few_rows_are_left_to_the_kernels(gpu):
    with pytest.raises(UnsupportedError, match="more than 16 rows"):
        SOLVER.build(PAIR.at(16), ways(PAIR)["batch"], CPU)
