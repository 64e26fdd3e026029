"""`experts` and `grouped_matmul` as users call them."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import lt_tuner
from lt_tuner.ops.experts.solver import ExpertsSolver
from tests.experts_data import ROUTINGS, expected_groups, expected_layer, in_fp8, layer_inputs, swiglu_oai
from tests.format_data import decoded_by_owner
from tests.gpu.pinning import GPU, needs_hopper, pin
from tests.helpers import exact_linear, integers, offset, problem
from tests.kernel_cases import experts, grouped

BF16 = torch.bfloat16
# For the skinny kernels, and for the tile kernel.
few_and_many = pytest.mark.parametrize("m", [2, 300])


def inputs(m, dtype=BF16):
    return layer_inputs(m, 264, 128, 6, 3, dtype, GPU)


def captured(call):
    """A capture fails on any wait for the device."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    return graph, out


@few_and_many
def test_one_graph_serves_every_routing(dispatcher, m):
    held = inputs(m)
    graph, out = captured(partial(dispatcher.experts, *held))
    for name, change in ROUTINGS.items():
        change(*(fresh := inputs(m)))
        torch._foreach_copy_(list(held), list(fresh))
        graph.replay()
        assert torch.equal(out, expected_layer(*fresh)), name
    assert dispatcher.stats()["defaults"] == 1


@few_and_many
@pytest.mark.parametrize("mode", ["tensor", "row", "128x128"])
def test_fp8_weights_under_every_routing(dispatcher, m, mode):
    for name, change in ROUTINGS.items():
        change(*(given := layer_inputs(m, 272, 256, 6, 3, BF16, GPU)))
        (gate_up, first), (down, second) = (in_fp8(each, mode) for each in given[1:3])
        gate_up.quantize_x = False
        result = dispatcher.experts(given[0], gate_up, down, *given[3:])
        assert torch.equal(result, expected_layer(given[0], first, second, *given[3:])), name
    assert dispatcher.stats()["defaults"] == len(ROUTINGS)


@needs_hopper
def test_fp8_experts_round_only_many_tokens_and_only_if_they_may(dispatcher, search):
    x, *stacks, ids, weights = layer_inputs(300, 272, 256, 6, 3, BF16, GPU)
    (gate_up, first), (down, second) = (in_fp8(each, "row") for each in stacks)
    expected = expected_layer(x, first, second, ids, weights).float()
    assert 0 < (dispatcher.experts(x, gate_up, down, ids, weights) - expected).norm() < 0.04 * expected.norm()
    assert torch.equal(dispatcher.experts(x[:9], gate_up, down, ids[:9], weights[:9]), expected[:9])
    # As the first release recorded such a layer.
    assert search(experts("300x512x272", 6, 3, dtype="bf16", scale_mode="row")).records
    dispatcher.reload()
    assert torch.equal(dispatcher.experts(x, gate_up, down, ids, weights), expected)
    assert dispatcher.stats()["hits"] == 1


@few_and_many
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_one_graph_serves_every_routing_of_gpt_osss_layer(dispatcher, m, dtype):
    """Its sizes, with other numbers for its clamp."""
    shapes = (m, 2880), (4, 5760, 2880), (4, 2880, 2880), (4, 5760), (4, 2880)
    x, *stacks, first, last = (torch.randn(each, device=GPU, dtype=dtype) for each in shapes)
    stacks = [dispatcher.QuantizedWeight.quantize(each / 30, "mxfp4") for each in stacks]
    _, _, _, ids, weights = held = layer_inputs(m, 8, 8, 4, 3, dtype, GPU)
    options = {"gate_up_bias": first, "down_bias": last, "swiglu_limit": 2.5, "swiglu_alpha": 1.3}
    graph, out = captured(
        partial(dispatcher.experts, x, *stacks, ids, weights, activation="swiglu_oai", **options)
    )
    values = [each.dequantize() for each in stacks]
    for name, change in ROUTINGS.items():
        change(*(fresh := layer_inputs(m, 8, 8, 4, 3, dtype, GPU)))
        torch._foreach_copy_(list(held), list(fresh))
        graph.replay()
        expected = expected_layer(
            x, *values, ids, weights, partial(swiglu_oai, 2.5, 1.3), (first, last)
        ).float()
        assert (out - expected).norm() <= torch.finfo(dtype).eps * expected.norm(), name
    assert dispatcher.stats()["defaults"] == 1


@pytest.mark.parametrize("m", [1, 40, 700])
@pytest.mark.parametrize(
    ("dtype", "low", "high", "unit"),
    [
        (BF16, 80, 170, 0),
        (torch.float16, 100, 124, 8),
        (torch.float16, 140, 150, -14),
        (torch.float16, 95, 135, 0),
    ],
)
def test_mxfp4s_scales_may_lie_beyond_fp16s_range(dispatcher, m, dtype, low, high, unit):
    exponents = torch.linspace(low, high, 200, device=GPU).byte()[:, None].repeat(1, 90)
    stored = torch.randint(256, (200, 1440), dtype=torch.uint8, device=GPU), exponents
    weight = dispatcher.QuantizedWeight.from_stored("mxfp4", *stored)
    x = integers(m, 2880, dtype=dtype, device=GPU) * (torch.rand(2880, device=GPU) < 0.005) * 2.0**unit
    expected = x.double() @ decoded_by_owner("mxfp4", [each.cpu() for each in stored]).to(GPU).T
    assert torch.equal(dispatcher.linear(x, weight), expected.to(dtype))
    assert dispatcher.stats()["defaults"] == (dtype == BF16 or high - low <= 24)


@few_and_many
def test_routing_of_any_type_and_stride(dispatcher, m):
    x, gate_up, down, ids, weights = given = inputs(m, torch.float16)
    expected = expected_layer(*given)
    for id_dtype, dtype in product((torch.int32, torch.int64), (torch.float16, BF16, torch.float32)):
        assert torch.equal(
            dispatcher.experts(x, gate_up, down, ids.to(id_dtype), weights.to(dtype)), expected
        )
    views = offset(x), gate_up, down, ids.int().T.contiguous().T, offset(weights.half())
    assert torch.equal(dispatcher.experts(*views), expected)
    assert torch.equal(dispatcher.experts(x[None], gate_up, down, ids[None], weights[None]), expected[None])
    assert dispatcher.experts(*given, out=x) is x
    assert torch.equal(x, expected)
    assert dispatcher.stats()["defaults"] == 9


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_what_goes_to_torch_is_right_too(dispatcher, dtype):
    x, gate_up, down, ids, weights = given = inputs(40, dtype)
    ROUTINGS["ids of -1 and E"](*given)
    assert dispatcher.experts(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, 264)
    transposed = gate_up.mT.contiguous().mT
    assert torch.equal(dispatcher.experts(x, transposed, down, ids, weights), expected_layer(*given))
    # Scaled down, since the gate's large values would carry some of the gradient past fp16's range.
    dispatcher.experts(x.requires_grad_(), *given[1:]).backward(torch.full_like(x, 2**-8))
    wide = x.detach().double().requires_grad_()
    expected_layer(wide, gate_up, down, ids, weights.nan_to_num()).sum().mul(2**-8).backward()
    assert (x.grad - wide.grad).norm() < 0.02 * wide.grad.norm()
    assert dispatcher.stats()["reasons"].keys() == {"empty", "strided view", "requires grad"}


@few_and_many
def test_inputs_that_the_kernel_before_writes_are_never_stale(dispatcher, m):
    """That kernel is one of ours, which lets the next start early."""
    held, sources = inputs(m), [inputs(m) for _ in range(2)]
    dispatcher.experts(*held)

    def rounds():
        results = []
        for turn in range(8):
            place = 1 + turn % 4
            new = sources[turn // 4][place].view(-1).view(torch.int32)[:, None]
            dispatcher.cumsum(new, 1, out=held[place].view(-1).view(torch.int32)[:, None])  # a copy
            results.append(dispatcher.experts(*held))
        return results

    graph, results = captured(rounds)
    expected = [each.clone() for each in held]
    graph.replay()
    for turn, result in enumerate(results):
        expected[1 + turn % 4] = sources[turn // 4][1 + turn % 4]
        assert torch.equal(result, expected_layer(*expected))


def test_each_call_keeps_its_own_descriptor(dispatcher):
    first, second = inputs(300), inputs(300)
    graph, out = captured(partial(dispatcher.experts, *first))
    for _ in range(3):
        moved = [each.clone() for each in second]
        assert torch.equal(dispatcher.experts(*moved), expected_layer(*second))
        moved[1].fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected_layer(*first))


@few_and_many
def test_two_streams_beside_a_third_that_holds_the_card(dispatcher, m):
    layers, streams = [inputs(m) for _ in range(2)], [torch.cuda.Stream() for _ in range(3)]
    large = torch.randn(8192, 8192, device=GPU, dtype=BF16)
    dispatcher.experts(*layers[0])
    torch.cuda.synchronize()
    results = []
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 3]):
            if turn % 3 == 2:
                large @ large
            else:
                results.append(dispatcher.experts(*layers[turn % 3]))
    torch.cuda.synchronize()
    expected = [expected_layer(*each) for each in layers]
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


@pytest.mark.parametrize("m", [1, 40])
def test_weights_past_two_billion_are_read_in_place_with_little_scratch(dispatcher, m):
    x, *stacks, ids, weights = layer_inputs(m, 4096, 1024, 3, 2, BF16, GPU)
    gate_up, down = (each.new_empty(260, *each.shape[1:]) for each in stacks)
    gate_up[-3:], down[-3:] = stacks
    assert gate_up[:-3].numel() > 2**31
    ids += 257
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = dispatcher.experts(x, gate_up, down, ids, weights)
    assert torch.cuda.max_memory_allocated() - before < 2 * ids.numel() * 2 * (4096 + 1024) + 2**13
    assert torch.equal(result, expected_layer(x, *stacks, ids - 257, weights))


@pytest.mark.parametrize("layout", ["nn", "nt"])
@pytest.mark.parametrize(("n", "k"), [(136, 200), (131, 77)])
def test_one_graph_serves_any_offsets(dispatcher, layout, n, k):
    a, b = integers(500, k, device=GPU), integers(4, k, n, device=GPU)
    b = b if layout == "nn" else b.mT.contiguous().mT
    offsets = torch.zeros(4, dtype=torch.int32, device=GPU)
    graph, out = captured(partial(dispatcher.grouped_matmul, a, b, offsets))
    a[450:] = torch.nan
    for given, ends in [
        ([1, 18, 18, 450], None),
        ([0, 0, 0, 0], None),
        ([0, 449, 449, 449], None),
        ([-5, 300, 7, 400], [0, 300, 300, 400]),
    ]:
        offsets.copy_(torch.tensor(given))
        graph.replay()
        assert torch.equal(out, expected_groups(a, b, ends or given))
    beyond = torch.tensor([9, 2**40, 2**40, 2**40], device=GPU)
    assert torch.equal(dispatcher.grouped_matmul(a[:99], b, beyond), expected_groups(a[:99], b, [9, 99]))
    assert dispatcher.stats()["defaults"] == 2


def test_route_torch_takes_grouped_mm(dispatcher):
    a, b = integers(200, 64, dtype=BF16, device=GPU), integers(3, 72, 64, dtype=BF16, device=GPU).mT
    offsets = torch.tensor([10, 10, 200], dtype=torch.int32, device=GPU)
    with lt_tuner.route_torch():
        result = F.grouped_mm(a, b, offs=offsets)
    assert torch.equal(result, expected_groups(a, b, [10, 10, 200]))
    assert dispatcher.stats()["problems"] == {"grouped_matmul 200x72x64 bf16 nt experts=3": 1}
    assert dispatcher.stats()["defaults"] == 1


def test_a_search_over_a_range_hits_at_every_m(search, dispatcher):
    outcome = search(experts("3-4x256x264", 6, 3, dtype="bf16"))
    assert {record.solver for record in outcome.records} == {ExpertsSolver.name}, outcome.failure
    assert {"skewed", "empty"} < set(outcome.records[0].gates)
    dispatcher.reload()
    for m in (3, 4):
        assert torch.equal(dispatcher.experts(*(given := inputs(m))), expected_layer(*given))
    assert dispatcher.stats()["hits"] == 2


def test_a_grouped_product_is_searched_beside_torch(tune, dispatcher):
    record = tune(grouped("200x72x64", 3, dtype="bf16", layout="nt"))
    assert record.torch.verdict == "right"
    dispatcher.reload()
    a, b = integers(200, 64, dtype=BF16, device=GPU), integers(3, 72, 64, dtype=BF16, device=GPU).mT
    offsets = torch.tensor([0, 7, 150], dtype=torch.int32, device=GPU)
    assert torch.equal(dispatcher.grouped_matmul(a, b, offsets), expected_groups(a, b, [0, 7, 150]))
    assert dispatcher.stats()["hits"] == 1


@needs_hopper
def test_the_tile_kernel_replays_an_unaligned_linear(tune, dispatcher, cache):
    pin(cache, tune(problem("40x5003x72", layout="nt", epilogue="bias")), "tiled")
    x, weight, bias = (integers(*shape, device=GPU) for shape in ((40, 72), (5003, 72), (5003,)))
    assert torch.equal(dispatcher.linear(x, weight, bias), exact_linear(x, weight, bias))
    assert dispatcher.stats()["hits"] == 1
