"""Records and kernels away from where they were made: another library, a part of the card, little memory."""

import json

import pytest
import torch

import lt_tuner
from lt_tuner.cuda import driver, kernel, nvrtc
from lt_tuner.dispatcher import plans
from lt_tuner.errors import CudaError
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.call import Miss
from lt_tuner.ops.verify import exact_gate
from lt_tuner.solvers.base import target_of
from lt_tuner.store import cache_file, locations
from lt_tuner.store.catalog import list_records
from tests.gpu.pinning import GPU, configs, needs_hopper, pin
from tests.gpu.test_untuned import operands
from tests.helpers import exact_linear, problem, python


@pytest.fixture(autouse=True)
def own_cache(dispatcher, cache, monkeypatch):
    monkeypatch.setattr(plans, "_warned", set())
    dispatcher.configure(cache=cache)


def next_patch():
    return target_of(GPU).model_copy(update={"cublaslt": target_of(GPU).cublaslt + 1})


def test_the_shipped_records_replay_from_another_patch_even_inside_a_capture(dispatcher, cache, monkeypatch):
    shipped = [
        each.record
        for each in list_records(locations.shipped_cache(), print)
        if each.target == target_of(GPU)
    ]
    records = [
        each
        for each in shipped
        if each.problem.dtype in ("fp16", "bf16") and each.problem.op == "matmul" and each.flop < 2e11
    ]
    if not records:
        pytest.skip("no records ship for this card and library")
    cache_file.save(cache, next_patch(), *records)
    monkeypatch.setattr(locations, "shipped_cache", lambda: cache)
    for record in records:
        tuned, dtype = record.problem, torch.float16 if record.problem.dtype == "fp16" else torch.bfloat16
        x, weight, bias = operands(tuned.m, tuned.n, tuned.k, dtype)
        tensors = (x, weight if tuned.layout == "nt" else weight.T.contiguous().T, *[bias] * tuned.has_bias)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            out = dispatcher.linear(*tensors)
            graph.capture_end()
        graph.replay()
        assert torch.equal(out, exact_linear(*tensors)), tuned
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (len(records), 0)


def test_another_patchs_plan_that_is_wrong_here_is_not_replayed(tune, dispatcher, cache):
    narrow, operation = problem("64x512x8200", layout="nt"), OPERATIONS["matmul"]
    splits = (each for each in configs(narrow, most=3000) if each["split_k"] > 8)
    build = operation.solvers["cublaslt"].build
    config = next(
        (each for each in splits if exact_gate(operation, narrow, build(narrow, each, GPU), GPU)), None
    )
    if config is None:
        pytest.skip("this library has no wrong plan here")
    changes = {"solver": "cublaslt", "solver_version": "1", "config": config, "host_us": 1}
    cache_file.save(cache, next_patch(), tune(narrow).model_copy(update=changes))
    dispatcher.configure(cache=cache)
    x, weight, _ = operands(64, 512, 8200, torch.float16)
    with pytest.warns(lt_tuner.LtTunerWarning, match="lt-tuner search --upgrade"):
        assert torch.equal(dispatcher.linear(x, weight), exact_linear(x, weight))
    assert dispatcher.stats()["reasons"] == {Miss.STALE: 1}


ON_A_GREEN_CONTEXT = """
import json, warnings, torch
from lt_tuner import dispatcher, nvfp4
from lt_tuner.cuda.driver import api, call
from tests.helpers import exact_linear, integers

few, many, weight = (integers(rows, 8192, device="cuda", top=1) for rows in (4, 256, 256))
codes = torch.randint(256, (256, 4096), dtype=torch.uint8, device="cuda")
scales = torch.ones(256, 512, device="cuda").to(torch.float8_e4m3fn)
calls = [
    lambda: dispatcher.linear(few, weight),
    lambda: dispatcher.linear(many, weight),
    lambda: dispatcher.nvfp4_linear(few, codes, scales),
]
expected = [[each() for _ in range(3)][0] for each in calls]
torch.cuda.synchronize()

device = call("cuDeviceGet", 0)
whole = call("cuDeviceGetDevResource", device, api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
parts = call("cuDevSmResourceSplitByCount", 1, whole, 1, 4)  # 1: its SMs need not share a GPC
green = call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", parts[:1], 1), device, 1)
stream = torch.cuda.ExternalStream(int(call("cuGreenCtxStreamCreate", green, 1, 0)))
with torch.cuda.stream(stream):
    try:
        torch.nn.functional.linear(many, weight)
    except RuntimeError:
        raise SystemExit("torch fails") from None
dispatcher.stats(reset=True)
with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(stream):
    warnings.simplefilter("always")
    right = all(torch.equal(each(), wanted) for _ in range(2) for each, wanted in zip(calls, expected))
    there = dispatcher.stats(reset=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        outs = [each() for each in calls]
    graph.replay()
    right &= all(map(torch.equal, outs, expected))
dispatcher.stats(reset=True)
right &= all(torch.equal(each(), wanted) for each, wanted in zip(calls, expected))
print(json.dumps([right, [str(each.message) for each in caught], there, dispatcher.stats()]))
"""


@needs_hopper
def test_on_a_green_context_clusters_give_way_with_one_warning(tune, cache):
    square = problem("256x256x8192", layout="nt")
    four_blocks = 4  # CUBLASLT_CLUSTER_SHAPE_4x1x1
    pin(cache, tune(square), config=next(each for each in configs(square) if each["cluster"] == four_blocks))
    done = python("-c", ON_A_GREEN_CONTEXT)
    if done.stderr.rstrip().endswith("torch fails"):
        pytest.skip("torch's own product cannot run on these SMs, so there is nothing to give way to")
    assert done.returncode == 0, done.stderr
    right, warnings, there, afterwards = json.loads(done.stdout)
    assert (right, len(warnings)) == (True, 1), done.stdout
    assert (there["reasons"], there["defaults"]) == ({Miss.NOT_LAUNCHED: 6}, 4)
    assert (afterwards["hits"], afterwards["reasons"]) == (1, {Miss.NO_RECORD: 2})


def test_a_kernel_that_failed_to_load_once_runs_later(dispatcher, monkeypatch):
    def short_of_memory(name, *arguments, real=driver.call):
        if name == "cuModuleLoadData":
            raise CudaError(f"{name}: CUDA_ERROR_OUT_OF_MEMORY")
        return real(name, *arguments)

    kernel._function.cache_clear()
    tensors = operands(1, 520, 2048)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "call", short_of_memory)
        with pytest.warns(lt_tuner.LtTunerWarning, match="tried again"):
            assert torch.equal(dispatcher.linear(*tensors), exact_linear(*tensors))
    assert torch.equal(dispatcher.linear(*tensors), exact_linear(*tensors))
    assert (dispatcher.stats()["misses"], dispatcher.stats()["defaults"]) == (2, 1)


def test_ptx_loads_where_nvrtc_has_no_code_for_the_card(dispatcher, monkeypatch):
    monkeypatch.setattr(nvrtc, "architecture", lambda capability: "compute_80")
    monkeypatch.setattr(kernel, "_driver_version", lambda: 0)  # such code cannot wait for its inputs
    monkeypatch.setattr(kernel, "_function", kernel._function.__wrapped__)
    x = torch.ones(3, 77, device=GPU)
    assert torch.equal(dispatcher.cumsum(x, 1), x.cumsum(1))
    assert dispatcher.stats()["defaults"] == 1
