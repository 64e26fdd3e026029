"""`cumsum`, with no records."""

import pytest
import torch

from tests.gpu.pinning import GPU
from tests.helpers import integers, offset, padded

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]


def exact(x, dim, dtype=None):
    wide = x.movedim(dim, -1).contiguous().cumsum(-1, dtype=torch.float64 if x.is_floating_point() else None)
    return wide.movedim(-1, dim).to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lengths_around_the_tiles(dispatcher, dtype):
    for length in (0, 1, 1023, 1024, 1025, 70_001, 3_000_001):
        x = integers(length, dtype=dtype, device=GPU)
        result = dispatcher.cumsum(x, 0)
        assert result.dtype == torch.cumsum(x[:1], 0).dtype
        assert torch.equal(result, exact(x, 0)), length
    assert dispatcher.stats()["defaults"] == 6


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(3, 5000, 7), (130, 17, 600), (1, 20_001, 64)], ids=str)
def test_every_dimension_in_place_too(dispatcher, shape, dtype):
    for dim in (0, 1, -1):
        x = integers(*shape, dtype=dtype, device=GPU)
        expected = exact(x, dim, dtype)
        assert torch.equal(dispatcher.cumsum(x, dim), exact(x, dim))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert dispatcher.cumsum(x, dim, out=x) is x
        assert torch.cuda.max_memory_allocated() - before <= 0.01 * x.nbytes + 512
        assert torch.equal(x, expected)


def test_views_and_an_output_that_overlaps_in_part(dispatcher):
    x = integers(300, 1001, dtype=torch.float32, device=GPU)
    for view in (offset(x), padded(x), x.t(), x[:1].expand_as(x), x[::2, ::3]):
        assert torch.equal(dispatcher.cumsum(view, 1), exact(view, 1))
    assert dispatcher.stats()["defaults"] == 5
    flat = x.view(-1)
    expected = exact(flat[:-4096], 0)
    assert torch.equal(dispatcher.cumsum(flat[:-4096], 0, out=flat[4096:]), expected)


@pytest.mark.parametrize("shape", [(2**31 + 1025,), (3, 2**30 - 3), (2**26 + 5, 32)], ids=str)
def test_over_2_to_the_31_elements(dispatcher, shape):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    dim = shape.index(max(shape))
    x = torch.ones(shape, dtype=torch.int32, device=GPU)
    dispatcher.cumsum(x, dim, out=x)
    for start in range(0, shape[dim], 2**24):
        part = x.movedim(dim, -1)[..., start : start + 2**24]
        assert (part == torch.arange(start + 1, start + 1 + part.shape[-1], device=GPU).int()).all()
    del x, part
    torch.cuda.empty_cache()


def test_on_gaussian_data_the_error_is_small_and_the_bits_repeat(dispatcher):
    x = torch.randn(2**28, device=GPU)
    first, expected = dispatcher.cumsum(x, 0), x.cumsum(0, dtype=torch.float64)
    error = (first - expected).abs_().max() / expected.abs().max()
    print(f"error {error:.1e} of the largest sum")
    assert error < 1e-5
    assert all(torch.equal(dispatcher.cumsum(x, 0), first) for _ in range(10))


def test_16_bit_floats_sum_in_fp32(dispatcher):
    x = torch.ones(50_000, dtype=torch.float16, device=GPU)
    assert dispatcher.cumsum(x, 0)[-1] == x.new_tensor(50_000)
    assert dispatcher.cumsum(x.requires_grad_(), 0)[-1] == x.new_tensor(50_000)
    with torch.autocast("cuda"), torch.no_grad():
        assert torch.equal(dispatcher.cumsum(x, 0), torch.cumsum(x, 0))


@pytest.mark.parametrize(
    ("shape", "dim"), [((4, 50_000), 1), ((4, 50_000, 3), 1), ((4, 50, 4000), 1)], ids=str
)
def test_nan_and_infinities_reach_only_later_sums_of_their_own_run(dispatcher, shape, dim):
    x, length = integers(*shape, dtype=torch.float32, device=GPU), shape[dim]
    x[0, length // 3], x[0, length // 2], x[1, -1], x[2, 7] = torch.inf, -torch.inf, torch.nan, torch.inf
    torch.testing.assert_close(dispatcher.cumsum(x, dim), exact(x, dim), rtol=0, atol=0, equal_nan=True)


def test_two_streams_and_two_graphs_share_no_state(dispatcher):
    inputs = [integers(3_000_000, dtype=torch.float32, device=GPU) for _ in range(2)]
    streams, graphs, outs = [torch.cuda.Stream(), torch.cuda.Stream()], [], []
    for x in inputs:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs.append([dispatcher.cumsum(x, 0) for _ in range(10)])
        graphs.append(graph)
    for _ in range(5):
        eager = []
        for x in inputs:
            x.copy_(integers(len(x), device=GPU))
        torch.cuda.synchronize()
        for x, graph, stream in zip(inputs, graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                eager.append(dispatcher.cumsum(x, 0))
        torch.cuda.synchronize()
        for x, replayed, direct in zip(inputs, outs, eager, strict=True):
            assert (torch.stack([*replayed, direct]) == exact(x, 0)).all()


def test_a_scan_sees_what_the_scan_before_it_wrote(dispatcher):
    start = integers(500_000, dtype=torch.int64, device=GPU)
    x, expected = start.clone(), start
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(30):
            dispatcher.cumsum(x, 0, out=x)
    for _ in range(30):
        expected = expected.cumsum(0)
    for _ in range(10):
        x.copy_(start)
        graph.replay()
        assert torch.equal(x, expected)
