"""The backend's fusions for encoders: a GELU, and siblings and a residual on many rows."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from lt_tuner.dispatcher.plans import Plans
from tests.backend_cases import ENCODERS, K, N, assert_near, check, check_encoder, inputs, parameters, shown
from tests.helpers import problem

HALF = torch.float16
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize(
    ("m", "dtype", "fusions"),
    [
        (256, HALF, ["2048+2048", ""]),
        (257, HALF, ["", "", ""]),
        (257, torch.float32, ["2048+2048", "residual"]),
    ],
    ids=str,
)
def test_wide_16_bit_products_of_many_rows_stay_apart(compiled, capsys, m, dtype, fusions):
    def function(x, y, q, k, out):
        return F.linear(x, q) * 2, F.linear(x, k) * 2, F.linear(y, out) + y[:, :1].expand(-1, 2048) * 2

    given = [torch.randn(rows, 16, dtype=dtype) for rows in (m, m, 2048, 2048, 2048)]
    assert_near(compiled(function)(*given), function(*given))
    assert shown(capsys) == Counter(fusions)


def test_a_fused_gelu_gives_way_to_a_promise_of_the_gemms_bits(
    compiled, solvers, tune, cpu_dispatcher, monkeypatch
):
    monkeypatch.setattr(Plans, "compile_ahead", lambda self, problem: None)
    monkeypatch.setattr(Plans, "default", lambda *_: pytest.fail("the promised plan must run"))
    solvers(("right", 50))
    tune(problem((3, N, K), layout="nt", epilogue="bias"), match_torch=True)
    function = lambda x, r, p: F.gelu(F.linear(x, p.up, p.bias))  # noqa: E731
    check(compiled(function), function, inputs(3, HALF, "cpu"), parameters(HALF, "cpu"))
    assert (cpu_dispatcher.stats()["hits"], cpu_dispatcher.stats()["misses"]) == (1, 0)


@pytest.mark.parametrize("case", ENCODERS, ids=lambda case: "-".join(map(str, case[:3])))
def test_an_encoder_is_fused(compiled, capsys, case):
    check_encoder(compiled, capsys, "cpu", *case)


def test_an_encoder_is_fused_in_one_graph_for_requests_of_any_size(compiled, capsys):
    check_encoder(compiled, capsys, "cpu", *ENCODERS[0], dynamic=True)


@pytest.mark.parametrize(
    ("activation", "fusion"),
    [
        (F.gelu, "bias_gelu_erf"),
        (lambda h: 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3))), "bias_gelu_tanh"),
        (lambda h: F.gelu(h) * 2, "bias_gelu_erf"),
        (lambda h: F.gelu(h) + h, ""),
        (lambda h: (F.gelu(h), h), ""),
        (lambda h: F.gelu(h * 1.01), ""),
        (lambda h: h * torch.sigmoid(1.702 * h), ""),
        (lambda h: F.gelu(h.float()), ""),
    ],
)
@pytest.mark.parametrize("transposes", [True, False])
def test_only_a_gelu_that_alone_reads_the_product_is_fused(compiled, capsys, activation, fusion, transposes):
    def function(x, r, p):
        return activation(F.linear(x, p.up, p.bias) if transposes else torch.addmm(p.bias, x[0], p.columns))

    p = parameters(HALF, "cpu")
    p.columns = p.up.T.contiguous()
    check(compiled(function), function, inputs(3, HALF, "cpu"), p)
    assert shown(capsys) == {fusion: 1}
