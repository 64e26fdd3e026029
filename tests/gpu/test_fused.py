"""The fused products through the dispatcher, and their hazards."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from tests.format_data import LAYOUTS
from tests.fused_data import FORMATS, FUSIONS, MIXTURES, NEW_LENGTHS, fused_case
from tests.gpu.pinning import GPU, configs, needs_hopper, pin
from tests.gpu.test_kernels import rejections
from tests.helpers import integers, offset, padded, problem
from tests.kernel_cases import MANY_ROWS

pytestmark = pytest.mark.filterwarnings("error::lt_tuner.LtTunerWarning")


def calls(dispatcher):
    """Our kernel's runs with no record, and all calls that were counted."""
    stats = dispatcher.stats(reset=True)
    return stats["defaults"], stats["hits"] + stats["misses"]


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_one_call_untuned(dispatcher, kind, fusion):
    for m, dtype in ((1, torch.bfloat16), (11, torch.float16)):
        case = fused_case(kind, fusion, (m,), 1280, dtype, GPU, biased=[0] * (m > 1))
        for _ in range(3):  # the third takes the fast path
            case.check()
        assert calls(dispatcher) == (3, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_16_bit_weights_are_one_call_for_up_to_32_rows(dispatcher, fusion, dtype):
    for m in (17, 32):
        fused_case("dense", fusion, (m,), 3328, dtype, GPU).check()
    assert calls(dispatcher) == (2, 2)


@pytest.mark.parametrize(("kinds", "fusion"), MIXTURES, ids=str)
def test_siblings_of_several_formats_are_one_call_untuned(dispatcher, kinds, fusion):
    for m, dtype in ((1, torch.bfloat16), (11, torch.float16)):
        fused_case(kinds, fusion, (m,), 1280, dtype, GPU, biased=[0] * (m > 1)).check()
    assert calls(dispatcher) == (2, 2)


@needs_hopper
@pytest.mark.parametrize(("kinds", "fusion"), [*zip(FORMATS[1:], cycle(FUSIONS)), *MIXTURES], ids=str)
def test_quantised_weights_are_one_call_at_serving_batch_sizes(dispatcher, kinds, fusion):
    for m, dtype in ((17, torch.float16), (33, torch.bfloat16), (128, torch.bfloat16)):
        fused_case(kinds, fusion, (m,), 1280, dtype, GPU, biased=[0]).check()
    assert calls(dispatcher) == (3, 3)


@needs_hopper
@pytest.mark.parametrize(("kinds", "fusion", "k", "m"), NEW_LENGTHS, ids=str)
def test_a_new_length_has_the_bits_of_a_plan_of_its_own(dispatcher, kinds, fusion, k, m):
    whole = fused_case(kinds, fusion, (m,), k, device=GPU)
    whole.run()
    cases = [whole.first(m - fewer) for fewer in (1, 7, 2)]
    graphs = [torch.cuda.CUDAGraph() for _ in cases]
    shared = [case.run() for case in cases]
    for case, graph in zip(cases, graphs, strict=True):
        with torch.cuda.graph(graph):
            shared.append(case.run())
    for graph in graphs:
        graph.replay()
    for case, results in zip(cases * 2, shared, strict=True):
        case.check(results)
        dispatcher.configure()
        assert all(map(torch.equal, results, case.run()))


def test_siblings_of_more_rows_are_one_call_untuned(dispatcher):
    case = fused_case("dense", "576 136 136", (33,), device=GPU)
    for _ in range(3):
        case.check()
    assert calls(dispatcher) == (3, 3)


@pytest.mark.parametrize(
    ("kinds", "fusion", "m"),
    [
        ("dense", "norm 576 135", 33),
        ("row", "silu 72 72 residual", 385),
        (["q4k", "dense", "row"], "norm 64 32 16", 3),
    ],
    ids=str,
)
def test_more_rows_and_mixed_formats_run_apart(dispatcher, kinds, fusion, m):
    case = fused_case(kinds, fusion, (m,), device=GPU)
    if kinds == "row":  # which then rounds x
        case.x.copy_(integers(*case.x.shape, device=GPU).clamp(-1, 1))
    case.check()
    assert calls(dispatcher)[1] == len(case.weights)


@pytest.mark.parametrize("view", [offset, padded])
def test_x_and_the_weights_may_be_views(dispatcher, view):
    case = fused_case("dense", "norm silu 72 72 residual", device=GPU)
    replace(case, x=view(case.x)).check()
    replace(case, weights=[case.weights[0], view(case.weights[1])]).check()


@pytest.mark.parametrize(("kind", "m"), [("dense", 3), ("int4", 70)])
def test_out_may_be_the_residual_and_nothing_is_stored_outside_it(dispatcher, kind, m):
    case = fused_case(kind, "norm 72 residual", (m,), device=GPU)
    memory = torch.full((m + 16, 72), 7, dtype=torch.bfloat16, device=GPU)
    stream = memory[8:-8].copy_(case.extras["residual"])
    case.check(case.run(residual=stream, out=stream))
    assert (torch.cat([memory[:8], memory[-8:]]) == 7).all()


@pytest.mark.parametrize(("kind", "m"), [("dense", 3), ("row", 3), ("q4k", 3), ("plain", 3), ("q4k", 40)])
def test_a_norm_of_the_largest_fp16_and_of_zeros(dispatcher, kind, m):
    case = fused_case(kind, "norm 72", (m,), dtype=torch.float16, device=GPU)
    case.x[0], case.x[1] = case.x[0].sign() * 65504, 0
    case.check()


@pytest.mark.parametrize("kind", ["row", *LAYOUTS, "plain"])
def test_fp16_tokens_and_steps_of_any_size_keep_their_precision_under_a_norm(dispatcher, kind):
    case = fused_case(kind, "norm 72", (13,), 1024, torch.float16, GPU)
    case.x.mul_(torch.logspace(-16, 12, 13, base=2, device=GPU)[:, None])[:, 128:384].mul_(2**-6)
    case.extras["norm"] = dispatcher.RMSNorm(case.extras["norm"].weight / 64, 0.0)
    case.check()


@pytest.mark.parametrize("m", [8, 40])
@pytest.mark.parametrize("fusion", ["72 residual", "40 32"])
def test_bf16_tokens_of_any_size_keep_their_range_beside_fp8_weights(dispatcher, fusion, m):
    case = fused_case("row", fusion, (m,), 1024, device=GPU)
    case.x.mul_(torch.logspace(-100, 100, m, base=2, device=GPU)[:, None])[:, 128:384].mul_(2**-6)
    case.check()


@pytest.mark.parametrize("kind", ["row", *LAYOUTS, "plain"])
@pytest.mark.parametrize("fusion", ["norm silu 18944 18944", "norm 29000", "4096 residual"])
def test_the_defaults_for_layers_that_fill_the_card(dispatcher, kind, fusion):
    for m in (1, 16):
        fused_case(kind, fusion, (m,), 1024, device=GPU).check()
    assert calls(dispatcher) == (2, 2)


def test_each_product_waits_for_what_the_last_kernel_wrote(dispatcher):
    """Each adds its input, one column along, to a residual of zeros. Those are written just before."""
    shift, gain = torch.eye(1024, device=GPU).roll(1, 0).half(), torch.ones(1024, device=GPU).half()
    x = first = integers(4, 1024, device=GPU).ge(0).half() * 2 - 1
    weight, residual = torch.empty_like(shift), torch.empty_like(x)
    norm = dispatcher.RMSNorm(torch.empty_like(gain), 0.0)
    dispatcher.fused_linear(x, weight, norm=norm, residual=residual)
    torch.cuda._sleep(50_000_000)  # so that all are queued before any runs
    for _ in range(20):
        for written in (weight, residual, norm.weight):
            written.fill_(torch.nan)
        weight.copy_(shift), residual.zero_(), norm.weight.copy_(gain)
        for _ in range(2):
            x = dispatcher.fused_linear(x, weight, norm=norm, residual=residual)
    assert torch.equal(x, first.roll(40, 1))


def test_products_of_many_rows_wait_for_each_other_and_for_new_weights(dispatcher):
    """They share a workspace, and each may start while the one before is still running."""
    case = fused_case("int4", "norm 1024 residual", (70,), 1024, device=GPU)
    (weight,), norm = case.weights, case.extras["norm"]
    codes = weight.codes.clone()

    def chain(between):
        x = case.x
        for turn in range(30):
            if turn % 3 == 0:
                weight.codes.zero_().copy_(codes)
            x = dispatcher.fused_linear(x, weight, norm=norm, residual=x)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(50_000_000)
    assert torch.equal(chain(lambda: None), expected)


def test_a_first_call_inside_a_graph_reads_its_inputs_at_each_replay(dispatcher):
    case = fused_case("128x128", "norm 264 136", (5,), device=GPU)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = case.run()
    for _ in range(2):
        case.x.normal_()
        graph.replay()
        case.check(results)


@needs_hopper
def test_a_record_is_a_hit(tune, dispatcher, cache):
    record = tune(problem("3x400x512", op="fused_linear", dtype="bf16", fusion="norm silu"))
    pin(cache, record, "gemv")
    fused_case("dense", "norm silu 200 200", device=GPU).check()
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (1, 0)


@pytest.mark.parametrize(
    ("op", "modes", "kinds"),
    [("mixed", "q5k+g128", ["q5k", "int4"]), ("int4", "", "g64_desc_act")],
)
def test_mixed_formats_and_sorted_columns_are_searched_and_hit(search, dispatcher, op, modes, kinds):
    options = {"fusion": f"norm 200+128 {modes}", "scale_mode": None if modes else kinds}
    outcome = search(problem("1-3x328x512", op=f"fused_{op}_linear", dtype="bf16", **options))
    assert outcome.status == "tuned", outcome.failure
    fused_case(kinds, "norm 200 128", (2,), device=GPU).check()
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (1, 0)


def test_a_range_of_m(search, dispatcher):
    outcome = search(problem("1-16x328x512", op="fused_q4k_linear", dtype="bf16", fusion="norm 200+128"))
    assert outcome.status == "tuned", outcome.failure
    for m in range(1, 17):
        fused_case("q4k", "norm 200 128", (m,), device=GPU).check()
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (16, 0)


@needs_hopper
def test_a_range_of_serving_batch_sizes(search, dispatcher):
    outcome = search(problem("28-50x400x1024", op="fused_q4k_linear", dtype="bf16", fusion="norm silu"))
    assert outcome.status == "tuned", outcome.failure
    for m in (28, 32, 33, 49, 50):
        fused_case("q4k", "norm silu 200 200", (m,), 1024, device=GPU).check()
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (5, 0)


def first_of_each_way(tuned):
    return {config["way"]: config for config in reversed(list(configs(tuned, "many_rows", 9)))}


@needs_hopper
@pytest.mark.parametrize(("tuned", "offered"), MANY_ROWS.items(), ids=str)
def test_each_way_for_many_rows_is_exact(tuned, offered):
    ways = first_of_each_way(tuned)
    assert set(ways) == set(offered.split())
    # The heuristic's picks may add their parts in 16 bits, which later gates reject.
    assert rejections("many_rows", tuned, ways.values(), slice(2 if "batch" in ways else 1)) == []


@needs_hopper
@pytest.mark.parametrize("way", ["in_turn", "concurrent", "batch"])
def test_siblings_of_many_rows_keep_to_their_streams_order_and_to_a_graphs(tune, dispatcher, cache, way):
    tuned = problem("40x400x512", op="fused_linear", dtype="bf16", fusion="256+72+72")
    pin(cache, tune(tuned), "many_rows", first_of_each_way(tuned)[way])
    case = fused_case("dense", "256 72 72", (40,), device=GPU)
    x, (q, k, v) = case.x.clone(), case.weights
    both = torch.cat([k, v, k]).chunk(3)
    for weights in ([q, *both[:2]], [q, both[2], both[1]]):
        placed = replace(case, weights=weights)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            case.x.copy_(x)
            captured = [each.clone() for each in placed.run()]
        case.x.fill_(torch.nan)
        graph.replay()
        case.check(captured)
        case.x.fill_(torch.nan)
        torch.cuda._sleep(20_000_000)
        case.x.copy_(x)
        case.check([each.clone() for each in placed.run()])
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (4, 0)


@needs_hopper
def test_a_residual_of_many_rows_is_a_hit_and_may_be_the_output(tune, dispatcher, cache):
    tuned = problem("40x72x512", op="fused_linear", dtype="bf16", fusion="residual", epilogue="bias")
    pin(cache, tune(tuned), "many_rows")
    case = fused_case("dense", "norm 72 residual", (40,), device=GPU, biased=[0])
    stream = case.extras["residual"].clone()
    case.check(case.run(residual=stream, out=stream))
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (1, 0)


def test_a_range_that_passes_the_kernels_last_row(search, dispatcher):
    outcome = search(problem("28-40x144x512", op="fused_linear", dtype="bf16", fusion="72+72"))
    assert outcome.status == "tuned", outcome.failure
    for m in range(28, 41):
        fused_case("dense", "72 72", (m,), device=GPU).check()
    assert dispatcher.stats()["hits"] >= 13
