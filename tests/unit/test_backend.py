"""`torch.compile(backend="lt_tuner")` on a CPU, where a fused call computes its formula in torch."""

from collections import Counter
from functools import wraps
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config

import lt_tuner
from lt_tuner import dispatcher
from lt_tuner.dispatcher import plans
from lt_tuner.dispatcher.core import Dispatcher
from lt_tuner.dispatcher.plans import Plans
from lt_tuner.integrations import inductor as backend
from lt_tuner.integrations.inductor.storage import COPY
from tests import hub_kernels
from tests.backend_cases import (
    ESCAPES,
    LORA_FUSIONS,
    MODEL_FUSIONS,
    PATTERNS,
    QUANTISED_FUSIONS,
    K,
    N,
    assert_near,
    check,
    check_own_storage,
    inputs,
    model_step,
    parameters,
    quantised_llama,
    scaled,
    shown,
    with_lora,
)
from tests.checkpoint_data import IDS
from tests.helpers import use_dispatcher
from tests.models import wide_model
from tests.unit import cpu_solvers

HALF = torch.float16
EVERYTHING = PATTERNS["everything"].function
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def counted(monkeypatch):
    """The dispatcher as on a GPU with an empty cache, but with no kernels to run."""
    use_dispatcher(monkeypatch, Dispatcher(identify=lambda device: cpu_solvers.TARGET))
    monkeypatch.setattr(Plans, "default", lambda self, problem, missed: None)
    monkeypatch.setattr(Plans, "compile_ahead", lambda self, problem: None)
    return dispatcher


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_fused_rightly_or_left_alone(compiled, capsys, name):
    function, fusions = PATTERNS[name]
    check(compiled(function), function, inputs(3, HALF, "cpu"), parameters(HALF, "cpu"))
    assert shown(capsys) == Counter(fusions)


@pytest.mark.parametrize(
    ("name", "of_many"),
    [
        ("everything", {"72+72"}),
        ("siblings", {"", "576+136"}),
        ("merged gate", {""}),
        ("torch's norm", {""}),
        ("LoRA on q", {"", "72+8+136"}),
    ],
)
def test_dynamic_shapes_take_one_graph_for_few_rows_and_one_for_many(compiled, capsys, name, of_many):
    (function, fusions), p = PATTERNS[name], parameters(HALF, "cpu")
    p.merged, p.down, p.lift = map(torch.nn.Parameter, (p.merged, p.down, p.lift))  # whose sizes stay fixed
    whole = compiled(function, dynamic=True)
    for m in (3, 16, 2):
        check(whole, function, inputs(m, HALF, "cpu"), p)
    assert shown(capsys) == Counter(fusions)
    for m in (33, 40, 5):
        check(whole, function, inputs(m, HALF, "cpu"), p)
    assert set(shown(capsys)) == of_many
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize(
    ("name", "m", "fusions"),
    [
        ("everything", 33, [f"{N}+{N}"]),
        ("everything", 256, [f"{N}+{N}"]),
        ("everything", 257, [f"{N}+{N}"]),
        ("siblings", 33, ["576+136", ""]),  # of which only the last has a bias
        ("residual in place", 33, [""]),
        ("overwritten input", 33, ["", ""]),
    ],
    ids=str,
)
def test_of_more_rows_no_norm_or_glu_is_fused(compiled, capsys, name, m, fusions):
    function = PATTERNS[name].function
    check(compiled(function), function, inputs(m, HALF, "cpu"), parameters(HALF, "cpu"))
    assert shown(capsys) == Counter(fusions)


def test_4_bit_weights_are_fused_at_any_size_in_one_graph(compiled, capsys):
    function, fusions = PATTERNS["NVFP4"]
    whole, p = compiled(function, dynamic=True), parameters(HALF, "cpu")
    for m in (3, 40, 300):
        check(whole, function, inputs(m, HALF, "cpu"), p)
    assert (shown(capsys), counters["stats"]["unique_graphs"]) == (Counter(fusions), 1)


def test_16_bit_weights_are_fused_for_up_to_32_rows(compiled, capsys):
    check(compiled(EVERYTHING), EVERYTHING, inputs(32, HALF, "cpu"), parameters(HALF, "cpu"))
    assert shown(capsys) == Counter(PATTERNS["everything"].fusions)


@pytest.mark.parametrize("first", [3, 40])
@pytest.mark.parametrize("bounds", [{}, {"min": 2, "max": 64}], ids=str)
def test_a_size_marked_as_dynamic_keeps_its_whole_range(compiled, first, bounds):
    whole, p = compiled(EVERYTHING), parameters(HALF, "cpu")
    for m in (first, 5, 64):
        given = inputs(m, HALF, "cpu")
        for each in given:
            torch._dynamo.mark_dynamic(each, 1, **bounds)
        assert_near(whole(*given, p), EVERYTHING(*given, p))


def test_rows_that_depend_on_data(compiled):
    def function(x, r, p):
        return EVERYTHING(x[(chosen := x[..., 0] > 0)], r[chosen], p)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(compiled(function), function, inputs(9, HALF, "cpu"), parameters(HALF, "cpu"))


def test_weights_may_be_updated_or_replaced_after_compiling(compiled):
    whole, p = compiled(EVERYTHING), parameters(HALF, "cpu")
    for change in (lambda: None, lambda: p.up.data.neg_(), lambda: setattr(p, "gate", p.gate.flip(0))):
        change()
        check(whole, EVERYTHING, inputs(3, HALF, "cpu"), p)
    assert counters["stats"]["unique_graphs"] == 1


def test_a_norm_of_the_largest_fp16(compiled):
    x, r = inputs(3, HALF, "cpu")
    check(compiled(EVERYTHING), EVERYTHING, [x.sign() * 65504, r], parameters(HALF, "cpu"))


def test_fp32_is_not_fused(compiled, capsys):
    check(compiled(EVERYTHING), EVERYTHING, inputs(3, torch.float32, "cpu"), parameters(torch.float32, "cpu"))
    assert shown(capsys) == {"": 2}


def test_under_autocast(compiled):
    with torch.autocast("cpu", HALF):
        function, p = PATTERNS["siblings"].function, parameters(torch.float32, "cpu")
        check(compiled(function), function, inputs(3, torch.float32, "cpu"), p)


def test_what_needs_gradients_goes_to_inductor_unfused(compiled, monkeypatch, capsys):
    (x, r), p = inputs(3, HALF, "cpu"), parameters(HALF, "cpu")
    monkeypatch.setattr(plans, "_warned", set())
    with torch.enable_grad():
        with pytest.warns(lt_tuner.LtTunerWarning, match=r"needs gradients.*torch\.no_grad") as caught:
            result, _ = (
                compiled(each)(x.requires_grad_(), r, p)
                for each in (EVERYTHING, PATTERNS["siblings"].function)
            )
        found, expected = (torch.autograd.grad(each.sum(), x) for each in (result, EVERYTHING(x, r, p)))
    assert_near(*found, *expected)
    assert (shown(capsys), counters["stats"]["unique_graphs"]) == ({}, 2)
    assert [each.category for each in caught].count(lt_tuner.LtTunerWarning) == 1


def test_an_input_with_a_history_is_fused_under_no_grad(compiled, capsys):
    x, r = inputs(3, HALF, "cpu")
    with torch.enable_grad():
        x = x.requires_grad_() * 2
    p = parameters(HALF, "cpu")
    assert_near(compiled(EVERYTHING)(x, r, p), EVERYTHING(x, r, p))
    assert shown(capsys) == {"norm silu residual": 1}


def odd_operands(width, dtypes=(HALF,)):
    """Whatever broadcasts to three rows of that width, but for the plain vector."""
    shapes = [(), (1,), (1, 1), (3, 1), (1, width), (3, width)]
    odd = [torch.randn(shape).to(dtype) for shape in shapes for dtype in dtypes]
    return [*odd, torch.randn(1).half().expand(width), torch.randn(2 * width).half()[::2]]


@pytest.mark.parametrize("shape", [(3, K), (1, 3, K)], ids=str)
def test_a_bias_of_any_shape_gives_the_eager_result(compiled, shape):
    def function(x, p, wide, narrow):
        for each, bias in zip(wide, narrow, strict=True):
            gate, up = F.linear(x, p.merged, each).chunk(2, -1)
            yield F.silu(gate) * up
            yield F.silu(F.linear(x, p.gate, bias)) * F.linear(x, p.up, p.bias)
            yield F.linear(x, p.up, bias) + up.sum()

    p = parameters(HALF, "cpu")
    given = torch.randn(shape).half(), p, odd_operands(2 * N), odd_operands(N)
    assert_near(compiled(lambda: list(function(*given)))(), list(function(*given)))


def test_a_gain_scale_or_residual_of_any_shape_and_type_gives_the_eager_result(compiled):
    def function(x, p, gains, others):
        for gain, other in zip(gains, others, strict=True):
            yield F.linear((scaled(x).half() * gain).half(), p.up) + other
            yield F.silu(F.linear(x, p.gate)) * other * F.linear(x, p.up)

    p, both = parameters(HALF, "cpu"), (HALF, torch.float32)
    gains, others = ([*odd_operands(width, both), torch.randn(width)] for width in (K, N))
    given = torch.randn(3, K).half(), p, gains, others
    assert_near(compiled(lambda: list(function(*given)))(), list(function(*given)))


def test_results_that_leave_the_graph_have_storage_of_their_own(compiled, capsys, nodes):
    check_own_storage(compiled, list(ESCAPES.values()), "cpu")
    assert shown(capsys) == {f"{N}+{N}+{N}+{N}": len(ESCAPES) // 2}
    assert [node.target for node in nodes].count(COPY) == 2 * len(ESCAPES)


def test_a_result_that_alone_leaves_the_graph_starts_its_storage(compiled):
    def function(x, p):
        return F.linear(x, p.q).sum(), F.linear(x, p.k)

    _, k = compiled(function)(inputs(3, HALF, "cpu")[0], parameters(HALF, "cpu"))
    assert (k.storage_offset(), k.untyped_storage().nbytes()) == (0, k.nbytes)


def test_filling_a_dynamic_cache_adds_no_copy(compiled, nodes):
    model, arguments = model_step("llama", HALF, "cpu")
    found, expected = (
        [
            each
            for layer in step(arguments["input_ids"]).past_key_values.layers
            for each in (layer.keys, layer.values)
        ]
        for step in (compiled(model), model)
    )
    assert_near(found, expected)
    assert len({each.untyped_storage().data_ptr() for each in found}) == len(found)
    assert COPY not in [node.target for node in nodes]


def test_an_operator_writes_to_the_right_one_of_joined_results(compiled):
    def function(x, r, p):
        return F.linear(x, p.gate) * ESCAPES["written by an operator"](F.linear(x, p.up))

    check(compiled(function), function, inputs(3, HALF, "cpu"), parameters(HALF, "cpu"))


def test_a_mode_and_the_users_own_pass_reach_inductor(compiled, capsys):
    seen, p = [], parameters(HALF, "cpu")

    def own_pass(graph):
        seen.append(config.coordinate_descent_tuning)

    options = {"joint_custom_pre_pass": own_pass}
    check(compiled(EVERYTHING, options=options), EVERYTHING, inputs(1, HALF, "cpu"), p)
    torch.compiler.reset()
    with config.patch(options):
        check(compiled(EVERYTHING, mode="max-autotune-no-cudagraphs"), EVERYTHING, inputs(1, HALF, "cpu"), p)
    assert (seen, shown(capsys)) == ([False, True], {"norm silu residual": 2})


@pytest.mark.parametrize(
    ("family", "prepare"), [*((family, None) for family in MODEL_FUSIONS), ("qwen2", lt_tuner.accelerate)]
)
def test_a_tiny_model_gives_stock_logits(compiled, capsys, nodes, family, prepare):
    model, arguments = model_step(family, HALF, "cpu")
    expected = model(**arguments).logits
    assert_near(compiled(prepare(model) if prepare else model)(**arguments).logits, expected)
    found = shown(capsys)
    assert found.pop("", 0) + found.total() >= 9
    assert found == MODEL_FUSIONS[family]
    assert COPY not in [node.target for node in nodes]


@pytest.fixture
def with_kernels(tmp_path, monkeypatch):
    return hub_kernels.llama_with_kernels(tmp_path, "cpu", monkeypatch)


def kernels_run_by(function, *given, **named):
    hub_kernels.calls.clear()
    return function(*given, **named), dict(hub_kernels.calls)


def test_hub_kernels_give_way_under_this_backend_only(compiled, capsys, with_kernels):
    model, arguments = with_kernels
    found, calls = kernels_run_by(compiled(model), **arguments)
    assert (shown(capsys), calls) == (MODEL_FUSIONS["llama"], {})
    for other in (model, torch.compile(model, backend="eager", fullgraph=True)):
        expected, calls = kernels_run_by(other, **arguments)
        assert calls == {"norm": 5, "silu": 2, "rotary": 4}
        assert_near(found.logits, expected.logits)


def with_silu_kernel(own_forward):
    kernels = pytest.importorskip("kernels")
    layer = kernels.use_kernel_forward_from_hub("Own")(
        type("Own", (torch.nn.Module,), {"forward": own_forward})
    )
    with hub_kernels.mapped("cpu", Own=hub_kernels.Silu):
        return kernels.kernelize(layer(), mode=kernels.Mode.INFERENCE, device="cpu")


@pytest.mark.parametrize(
    ("own_forward", "calls"),
    [
        (lambda self, x: F.silu(x), {}),
        (lambda self, x: F.silu(x.cumsum(0).diff(dim=0, prepend=0 * x[:1])), {"silu": 1}),
        (lambda self, x: None, {"silu": 1}),
        (lambda self, x: self.missing(x), {"silu": 1}),
        (wraps(hub_kernels.Silu.forward)(lambda self, x: x), {"silu": 1}),
    ],
    ids=["rowwise", "a scan", "no body", "raises", "a wrapper"],
)
def test_a_hub_kernel_stays_unless_its_module_has_a_rowwise_forward(compiled, own_forward, calls):
    layer, x = with_silu_kernel(own_forward), torch.randn(3, 8)
    found, run = kernels_run_by(compiled(lambda x: layer(x)), x)
    assert_near(found, F.silu(x))
    assert run == calls


def test_a_forward_that_the_user_has_replaced_stays(compiled):
    layer, x = with_silu_kernel(lambda self, x: F.silu(x)), torch.randn(3, 8)
    whole = compiled(lambda x: layer(x))
    assert_near(whole(x), F.silu(x))
    layer.forward = MethodType(lambda self, x: -x, layer)
    assert_near(whole(x), -x)


@pytest.mark.parametrize("has_kernels", [False, True])
def test_generate_with_a_compile_config(compiled, capsys, nodes, request, has_kernels):
    from transformers import CompileConfig

    model, arguments = (
        request.getfixturevalue("with_kernels") if has_kernels else model_step("llama", HALF, "cpu")
    )
    settings = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(arguments["input_ids"], **settings)
    compile_config = CompileConfig(backend="lt_tuner", fullgraph=True)
    compile_config._compile_all_devices = True
    found = model.generate(
        arguments["input_ids"], cache_implementation="static", compile_config=compile_config, **settings
    )
    assert_near(found.logits, expected.logits)
    assert shown(capsys) == MODEL_FUSIONS["llama"]
    assert COPY not in [node.target for node in nodes]


def test_its_misses_are_problems_that_a_search_takes(compiled, counted, command, tmp_path):
    compiled(EVERYTHING)(*inputs(3, HALF, "cpu"), parameters(HALF, "cpu"))
    counted.write_misses(tmp_path / "misses.json")
    assert "norm silu residual" in command("shapes", "--from", tmp_path / "misses.json").out


def test_inductor_builds_it_and_its_cache_tells_it_from_stock(counted, monkeypatch, tmp_path):
    """Nothing is left here that Inductor needs a C++ compiler for."""
    monkeypatch.delenv(backend.SHOW_VARIABLE)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def function(x, r, p):
        return F.linear(x, p.q), F.linear(x, p.k)

    for name, calls in (("inductor", 0), ("lt_tuner", 1), ("lt_tuner", 1), ("inductor", 0)):
        torch.compiler.reset()
        counted.stats(reset=True)
        check(
            torch.compile(function, backend=name), function, inputs(3, HALF, "cpu"), parameters(HALF, "cpu")
        )
        assert (counted.stats()["misses"] > 0) == calls
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.parametrize("kind", QUANTISED_FUSIONS)
def test_a_quantised_model_is_fused(compiled, capsys, tmp_path, kind):
    model, ids = quantised_llama(kind, tmp_path, "cpu"), IDS
    assert_near(compiled(model)(ids, use_cache=False).logits, model(ids).logits)
    assert shown(capsys) == QUANTISED_FUSIONS[kind]


@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_unmerged_lora_keeps_the_base_layers_fusions(compiled, capsys, kind):
    model = with_lora(kind, "cpu")
    assert_near(compiled(model)(IDS, use_cache=False).logits, expected := model(IDS).logits)
    assert shown(capsys) == LORA_FUSIONS
    with model.disable_adapter():
        assert (model(IDS).logits - expected).norm() > 0.1 * expected.norm()


def test_a_model_that_reads_its_quantised_layers_weight_compiles_whole(compiled, capsys):
    model = wide_model("t5", num_layers=1).half()
    for each in model.modules():
        vars(each).pop("_keep_in_fp32_modules", None)  # or `quantize` would leave these layers
    lt_tuner.quantize(model, "q4k", layers="*.wo")
    arguments = {"input_ids": IDS, "decoder_input_ids": IDS, "use_cache": False}
    assert_near(compiled(model)(**arguments).logits, model(**arguments).logits)
    assert "q4k_linear" in capsys.readouterr().err
