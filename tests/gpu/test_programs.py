"""`lt-tuner run` and `lt_tuner.autotune`."""

import re
import sys

import pytest
import torch
from torch import nn

import lt_tuner
from lt_tuner.integrations.torch import route_torch
from tests.gpu.pinning import GPU, needs_hopper
from tests.helpers import cli, integers
from tests.models import tiny_model

PROGRAM = """
import multiprocessing, os, torch

def work():
    layer = torch.nn.Linear(512, 384, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.fill_(1), layer.bias.fill_(0)
    x = torch.ones(4, 512, device="cuda", dtype=torch.bfloat16)
    for _ in range(3):
        result = layer(x) @ layer.weight
    print(result.unique().item(), flush=True)
    os._exit(0)

if __name__ == "__main__":
    torch.ones(3, 5) @ torch.ones(5, 7)
    worker = multiprocessing.get_context("{method}").Process(target=work)
    worker.start()
    worker.join()
"""


@pytest.fixture(autouse=True)
def unrouted_afterwards():
    yield
    for switch in list(route_torch._switches):
        switch.undo()


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_an_unchanged_script_with_a_worker_is_tuned_by_one_run_and_hits_in_the_next(tmp_path, method):
    (script := tmp_path / "program.py").write_text(PROGRAM.format(method=method))
    for options, counts in (
        (["--tune", "--budget", "0.3"], "0 hits and 6 misses"),
        ([], "6 hits and 0 misses"),
    ):
        result = cli("run", *options, "--", sys.executable, script)
        assert (result.returncode, result.stdout) == (0, f"{512.0 * 384}\n"), result.stderr
        assert f"{counts}, in 1 process" in result.stderr


@pytest.mark.parametrize("way", ["stock", "accelerated", "backend"])
@torch.no_grad()
def test_after_autotune_the_next_call_hits(dispatcher, cache, monkeypatch, way):
    monkeypatch.setattr("lt_tuner.programs.misses.DEFAULT_MODEL_BUDGET_S", 0.2)
    dispatcher.configure(cache=cache)
    model, ids = tiny_model("llama").to(GPU, torch.bfloat16), torch.arange(4, device=GPU).view(1, 4)
    expected = model(ids, use_cache=False).logits
    if way == "accelerated":
        lt_tuner.accelerate(model)
    elif way == "backend":
        model = torch.compile(model, backend="lt_tuner", mode="reduce-overhead")
    with lt_tuner.autotune(quiet=True):
        for _ in range(3):
            model(ids, use_cache=False)
        assert any(key.startswith("fused") for key in dispatcher.stats()["problems"]) == (way == "backend")
    dispatcher.stats(reset=True)
    torch.testing.assert_close(model(ids, use_cache=False).logits, expected, rtol=0.02, atol=0.02)
    assert dispatcher.stats()["hits"] > 0
    assert dispatcher.stats()["problems"] == {}


def test_time_and_memory_of_autotune_beside_a_full_card(dispatcher, cache):
    dispatcher.configure(cache=cache)
    a, b = integers(24, 512, device=GPU), integers(512, 384, device=GPU)
    expected = a @ b
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2**27, dtype=torch.uint8, device=GPU)
    with pytest.warns(lt_tuner.LtTunerWarning) as caught, lt_tuner.autotune(quiet=True):
        assert torch.equal(a @ b, expected)
    del ballast
    torch.cuda.empty_cache()
    said = " ".join(str(each.message) for each in caught)
    assert re.search(r"GiB (are )?free", said)
    with open(re.findall(r"--from (\S+)", said)[0]) as misses:
        assert '"m": 24, "n": 384, "k": 512' in misses.read()


@pytest.mark.parametrize("shape", [(130, 512), (4, 50, 512)])
@pytest.mark.parametrize("bias", [True, False])
@torch.inference_mode()
def test_a_routed_layers_miss_has_torchs_bits_even_in_a_graph(dispatcher, shape, bias):
    layer = nn.Linear(512, 1032, bias, GPU, torch.bfloat16)
    x, graph = torch.randn(shape, device=GPU).bfloat16(), torch.cuda.CUDAGraph()
    expected = layer(x)
    with lt_tuner.route_torch():
        results = [layer(x) for _ in range(3)]
        with torch.cuda.graph(graph):
            results.append(layer(x))
    graph.replay()
    assert all(torch.equal(each, expected) for each in results)
    assert dispatcher.stats()["misses"] == 4


@needs_hopper
@pytest.mark.parametrize("m", [12, 32, 64, 128])
@torch.inference_mode()
def test_few_routed_rows_take_one_launch_of_ours_except_in_a_graph(dispatcher, m):
    layer, graph = nn.Linear(8192, 2568, True, GPU, torch.bfloat16), torch.cuda.CUDAGraph()
    x = torch.randn(m, 1, 8192, device=GPU).bfloat16()
    exact = nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    with lt_tuner.route_torch():
        results = [layer(x) for _ in range(3)] + [nn.functional.linear(x, layer.weight, layer.bias)]
        with torch.cuda.graph(graph):
            captured = layer(x)
    graph.replay()
    assert (dispatcher.stats()["defaults"], dispatcher.stats()["misses"]) == (4, 5)
    assert torch.equal(captured, layer(x))
    assert all(torch.equal(each, results[0]) for each in results)
    assert (results[0] - exact).norm() <= 1.01 * (captured - exact).norm()
