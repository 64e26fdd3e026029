"""Host time is measured on the dispatcher's own routes, and decides where a plan runs."""

from itertools import product

import pytest

from lt_tuner.adapters.pytorch import tf32
from lt_tuner.dispatcher import routes
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.rules import FUSED
from tests.default_cases import ATTENTIONS
from tests.helpers import exact_linear, integers, problem
from tests.unit import cpu_solvers

SMALL = problem("8x24x64", layout="nt")
CALL_US, SLOW_US = 10, 5000

KINDS = [
    *({"dtype": dtype} for dtype in ("fp16", "bf16", "fp32", "tf32", "int8")),
    *({"layout": layout, "batch": batch} for layout, batch in product(("nn", "nt", "tn", "tt"), (1, 3))),
    *({"epilogue": name, "batch": batch} for name, batch in product(("relu", "bias_gelu_tanh"), (1, 3))),
    {"out_dtype": "fp32", "epilogue": "bias"},
    *({"scale_mode": mode} for mode in ("tensor", "row", "1x128", "128x128", "mxfp8", "nvfp4")),
    {"dtype": "fp8_e5m2", "batch": 2, "fast_accum": True, "out_dtype": "fp32", "epilogue": "bias_relu"},
    *({"op": "nvfp4_gemv", "batch": 2, "scale_layout": layout} for layout in ("plain", "tiled")),
    {"op": "cumsum", "dim": 1, "dtype": "int32"},
    *({"op": each.op, "dtype": each.x_dtypes[-1], "epilogue": "bias"} for each in FORMAT_SPECS.values()),
    *({"op": "fp8_linear", "scale_mode": mode, "epilogue": "bias"} for mode in ("tensor", "row", "128x128")),
    {"op": "w8a16_linear", "dtype": "bf16", "scale_mode": "128x128"},
    *(
        {"op": f"nvfp4_{name}", "batch": batch, "scale_layout": layout}
        for name in ("linear", "matmul", "dual_gemm")
        for batch, layout in ((1, "tiled"), (2, "plain"))
    ),
    *({"op": op, "fusion": "norm residual", "epilogue": "bias"} for op in FUSED.values()),
    {"op": "int4_linear", "scale_mode": "g32_desc_act"},
    {"op": "fused_mixed_linear", "fusion": "norm q4_0+q5k addend silu"},
    *({"op": "experts", "experts": 3, "top_k": 2, "scale_mode": mode} for mode in ("none", "tensor", "row")),
    {"op": "fp8_experts", "experts": 3, "top_k": 2, "scale_mode": "row"},
    *({"op": "grouped_matmul", "experts": 3, "layout": layout} for layout in ("nn", "nt")),
    *({"op": "decode_attention", "batch": 2, "fusion": fusion} for fusion in ("4/2", *ATTENTIONS)),
]


@pytest.mark.parametrize("shape", ["8x260x272", "1x24x64", "12x1x16"])
@pytest.mark.parametrize("options", KINDS, ids=lambda options: "-".join(map(str, options.values())))
def test_a_problems_example_is_a_call_that_would_hit_it_without_a_copy(shape, options):
    (m, n, k), op = map(int, shape.split("x")), options.get("op", "")
    n *= 1 + (op in ("experts", "fp8_experts", "fused_mixed_linear"))
    if op == "decode_attention":
        m, k = min(m, n, 8), min(k, 256)
    wanted = problem(
        (
            m,
            1 if op == "nvfp4_gemv" else n,
            16 * k if op.startswith(("q", "i", "mx")) or "fused" in op else k,
        ),
        **options,
    )
    operands = OPERATIONS[wanted.op].zeros(wanted, "cpu")
    with tf32(wanted.dtype == "tf32"):
        function, options, tensors = OPERATIONS[wanted.op].example(wanted, operands)
        call = function.describe(tensors, *options)
    assert (call.problem, call.untunable, call.ready) == (wanted, None, True)
    assert [each.data_ptr() for each in tensors] == [each.data_ptr() for each in operands.values()]
    assert call.through_torch(*tensors).shape == call.shape


def test_every_operation_has_an_example():
    assert {
        problem((1, 1 + ("top_k" in each or "silu" in str(each)), 256), **each).op for each in KINDS
    } == set(OPERATIONS)


class LaunchTimer(cpu_solvers.CostTimer):
    """Charges for each launch of the slow plan. A real clock would also count the machine's load."""

    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def host_us(self, launch, count):
        self._launches.clear()
        launch()
        return CALL_US + sum(self._launches)


@pytest.fixture
def slow_to_launch(solvers, tune, monkeypatch):
    """Tunes a plan that wins on the device and is slow on the host. Returns the record and its launches."""
    launches = []

    def slow(*arguments):
        launches.append(SLOW_US)
        cpu_solvers.right(*arguments)

    def run(**settings):
        monkeypatch.setitem(cpu_solvers.BEHAVIOURS, "slow", slow)
        solvers(("slow", 50), **settings)
        rig = cpu_solvers.CpuDevice()
        rig.timer = LaunchTimer(launches)
        record = tune(SMALL, rig=rig)
        launches.clear()
        return record, launches

    return run


@pytest.mark.parametrize(
    ("torch_is", "capturing", "runs_plan"),
    [("right", False, False), ("right", True, True), ("drops_end_of_k", False, True)],
)
def test_a_plan_that_loses_on_the_host_runs_in_graphs_and_where_torch_is_wrong(
    slow_to_launch, cpu_dispatcher, monkeypatch, torch_is, capturing, runs_plan
):
    record, launches = slow_to_launch(torch=torch_is)
    assert record.host_us == CALL_US + SLOW_US
    assert record.torch.host_us == (CALL_US if torch_is == "right" else None)
    monkeypatch.setattr(routes, "is_capturing", lambda: capturing)
    x, weight = integers(8, 64), integers(24, 64)
    for _ in range(3):
        assert cpu_dispatcher.linear(x, weight).equal(exact_linear(x, weight))
    assert (len(launches), cpu_dispatcher.stats()["hits"]) == (3 * runs_plan, 3)
