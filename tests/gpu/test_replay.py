from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from lt_tuner.adapters import pytorch
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.call import Miss
from tests.gpu.pinning import GPU, configs, pin
from tests.helpers import exact_linear, integers, offset, padded, problem, python
from tests.views import VIEWS

SPLIT = problem("32x512x8192", layout="nt", epilogue="bias")
FAULTY = problem("16x256x11528", layout="nt", epilogue="bias")


def operands(tuned=SPLIT, device=GPU):
    return [integers(*shape, device=device) for shape in [(tuned.m, tuned.k), (tuned.n, tuned.k), (tuned.n,)]]


@pytest.fixture
def split(tune, dispatcher, shared_cache):
    """The dispatcher, on a plan that has both a workspace and a bias pointer to get wrong."""
    solver = OPERATIONS["matmul"].solvers["cublaslt"]
    splits = (config for config in configs(SPLIT) if config["split_k"] in (4, 8) and config["reduction"] == 2)
    config = next(config for config in splits if solver.build(SPLIT, config, GPU).workspace_bytes)
    pin(shared_cache, tune(SPLIT), config=config)
    # After two calls the hot path is in place, and the tests must get past it.
    for _ in range(2):
        dispatcher.linear(*operands())
    dispatcher.stats(reset=True)
    return dispatcher


def capture(function, *tensors):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [function(*tensors) for _ in range(20)]
    return graph, outs


@pytest.mark.parametrize("tuned", [SPLIT, FAULTY], ids=["torch right", "torch wrong"])
def test_views_and_awkward_outputs(split, tune, tuned):
    tune(tuned)
    for _ in range(2):
        split.linear(*operands(tuned))
    for name, view in VIEWS.items():
        tensors = view(*operands(tuned))
        assert torch.equal(split.linear(*tensors), exact_linear(*tensors)), name
    x, weight, bias = operands(tuned)
    expected = exact_linear(x, weight, bias)
    assert torch.equal(split.linear(*(offset(each, 8) for each in (x, weight, bias))), expected)
    assert split.linear(x[:0], weight, bias).shape == (0, tuned.n)
    overlapping = x.view(-1)[: expected.numel()].view_as(expected)
    for out in (torch.zeros_like(expected), offset(expected * 0), padded(expected * 0), overlapping):
        assert torch.equal(split.linear(x, weight, bias, out=out), expected)


def test_eight_threads_on_eight_streams_each_with_its_own_bias(split):
    x, weight, _ = operands()
    biases = [torch.full((SPLIT.n,), 8.0 * number, dtype=x.dtype, device=GPU) for number in range(8)]
    torch.cuda.synchronize()

    def work(bias):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = torch.stack([split.linear(x, weight, bias) for _ in range(200)])
            return bool((outs == exact_linear(x, weight, bias)).all())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, biases))
    assert split.stats()["hits"] == 1600


def test_new_threads_that_share_the_default_stream(split):
    sets = [operands() for _ in range(4)]
    split.linear(*sets[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: [split.linear(*tensors) for _ in range(100)], sets))
    for tensors, outs in zip(sets, results, strict=True):
        assert (torch.stack(outs) == exact_linear(*tensors)).all()


def test_work_is_ordered_on_the_current_stream(split):
    x, weight, bias = operands()
    late = torch.zeros_like(x)
    split.linear(late, weight, bias)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        pytorch.spin(20_000_000)
        assert torch.equal(split.linear(late.copy_(x), weight, bias), exact_linear(x, weight, bias))


def test_a_graph_outlives_another_graph_the_allocators_cache_and_its_plan(split):
    first, second = operands(), operands()
    doomed = capture(split.linear, *first)
    graph, outs = capture(split.linear, *second)
    del doomed
    split.reload()
    torch.cuda.empty_cache()
    litter = [torch.full((2**18,), 7, device=GPU) for _ in range(32)]
    second[0].copy_(first[0])
    graph.replay()
    assert torch.equal(outs[-1], exact_linear(*second))
    assert all((each == 7).all() for each in litter)
    assert split.stats()["misses"] == 0


def test_two_graphs_from_one_stream_replay_at_once_on_two(split):
    sets = [operands(), operands()]
    captured = [capture(split.linear, *tensors) for tensors in sets]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for _ in range(20):
        for (graph, _), stream in zip(captured, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for tensors, (_, outs) in zip(sets, captured, strict=True):
        assert (torch.stack(outs) == exact_linear(*tensors)).all()


def test_gradients_and_autocast_are_torchs(split):
    x, weight, bias = operands()
    bias = torch.nn.Parameter(bias)
    with torch.no_grad():
        for _ in range(3):
            split.linear(x, weight, bias)
    split.linear(x, weight, bias).sum().backward()
    assert (bias.grad == SPLIT.m).all()
    bias = bias.detach()
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(split.linear(x, weight, bias), F.linear(x, weight, bias))
    with torch.autocast("cuda", torch.float16):
        assert torch.equal(split.linear(x, weight, bias), exact_linear(x, weight, bias))
    assert (split.stats()["hits"], split.stats()["reasons"]) == (4, {Miss.GRAD: 1, Miss.AUTOCAST: 1})


def test_a_default_device_and_parameters_still_hit(split):
    x, weight, bias = operands()
    expected, parameter = exact_linear(x, weight, bias), torch.nn.Parameter(weight)
    torch.set_default_device("cuda")
    try:
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(split.linear(x, parameter, bias), expected)
    finally:
        torch.set_default_device(None)
    assert (split.stats()["hits"], split.stats()["misses"]) == (2, 0)


def test_the_tf32_switch_chooses_the_record(tune, dispatcher, shared_cache):
    pin(shared_cache, tune(problem("64x128x256", dtype="tf32")))
    a, b = torch.full((64, 256), 1 + 2**-14, device=GPU), torch.ones(256, 128, device=GPU)
    for allowed, value in ((True, 256), (False, 256 + 2**-6), (True, 256)):
        with pytorch.tf32(allowed):
            assert (dispatcher.matmul(a, b) == value).all()
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (2, 1)


def test_a_plan_that_is_slow_to_launch_runs_only_in_graphs(tune, dispatcher, cache):
    record = tune(problem("32x64x256", layout="nt"))
    pin(cache, record, host_us=1e4)
    dispatcher.configure(cache=cache)
    x, weight, _ = operands(record.problem)
    for _ in range(2):
        dispatcher.linear(x, weight)

    def asks_torch():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dispatcher.linear(x, weight)
        return any(event.name == "aten::linear" for event in profile.events())

    assert asks_torch()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert not asks_torch()


def test_algorithm_bytes_that_disagree_with_their_fields_are_refused(tune, dispatcher, cache):
    config = next(configs(SPLIT))
    pin(cache, tune(SPLIT), config={**config, "bytes": "ff" * 64})
    dispatcher.configure(cache=cache)
    tensors = operands()
    with pytest.warns(UserWarning, match="cannot be replayed"):
        assert torch.equal(dispatcher.linear(*tensors), exact_linear(*tensors))
    assert dispatcher.stats()["reasons"] == {Miss.REFUSED: 1}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_a_second_gpu_that_is_not_current(split):
    tensors = operands(device="cuda:1")
    result = split.linear(*tensors)
    assert torch.equal(result, exact_linear(*tensors))
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)


def test_a_first_call_inside_a_capture_may_also_be_a_miss():
    script = """
import torch
from lt_tuner import dispatcher
x, weight, bias = (torch.randint(-2, 3, shape, device="cuda").half() for shape in [(99, 64), (40, 64), (40,)])
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    plain, biased = dispatcher.linear(x, weight), dispatcher.linear(x, weight, bias)
graph.replay()
assert torch.equal(plain, (x.double() @ weight.double().T).half()) and torch.equal(biased, plain + bias)
assert (dispatcher.stats()["misses"], dispatcher.stats()["defaults"]) == (2, 0)
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
