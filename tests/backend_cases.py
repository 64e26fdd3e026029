"""Functions for the compiler's backend, each with the fusions that it should find there."""

from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel, SiglipVisionConfig, SiglipVisionModel, ViTConfig, ViTModel

import lt_tuner
from lt_tuner import dispatcher
from tests.checkpoint_data import write_gguf
from tests.fused_data import GATES, weight_of
from tests.models import tiny_model, wide_model

K, N = 256, 72


class Pattern(NamedTuple):
    function: Callable  # of x, a residual, and `parameters()`
    fusions: list[str]  # of each call, with "" for an ordinary product


def parameters(dtype, device):
    torch.manual_seed(0)
    shapes = {"gain": (K,), "shift": (K,), "bias": (N,), "merged": (2 * N, K), "down": (8, K), "lift": (N, 8)}
    shapes |= {
        "gate": (N, K),
        "up": (N, K),
        "q": (576, K),
        "k": (136, K),
        "square": (K, K),
        "merged_lift": (2 * N, 8),
    }
    tensors = {
        name: torch.randn(shape) / shape[-1] ** (len(shape) / 2 - 0.5) for name, shape in shapes.items()
    }
    quantised = {
        f"{name}{index}": weight_of(kind, N, K, dtype, device, 2.0**-index)[0]
        for name, kind in (("fp8_", "128x128"), ("q4k_", "q4k"), ("nvfp4_", "plain"))
        for index in range(2)
    }
    merged = {"rows": ("row", N), "tensor": ("tensor", N), "blocks": ("128x128", 256), "cut": ("128x128", N)}
    quantised |= {
        f"fp8_{name}": weight_of(kind, 2 * n, K, dtype, device)[0] for name, (kind, n) in merged.items()
    }
    return SimpleNamespace(**{name: each.to(device, dtype) for name, each in tensors.items()}, **quantised)


def inputs(m, dtype, device):
    return [torch.randn(1, m, width, device=device).to(dtype) for width in (K, N)]


def scaled(x, eps=0.5):
    """An epsilon so large that a wrong one shows."""
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def norm(x, p):
    return p.gain * scaled(x).to(x.dtype)


def swiglu(x, p):
    return F.silu(F.linear(x, p.gate)) * F.linear(x, p.up)


def by_a_sum(x, r, p):
    length = (x.float() * x.float()).sum(-1, keepdim=True) / K + 2
    return F.linear((x / length.sqrt() * p.gain).to(x.dtype), p.up)


def siblings(x, r, p):
    h = norm(x, p)
    return F.linear(h, p.q), F.linear(h, p.k), F.linear(h, p.up, p.bias)


def merged_gate(x, r, p):
    up, gate = F.linear(x, p.merged).chunk(2, -1)
    return up * (gate * torch.sigmoid(gate))


def returned_norm(x, r, p):
    return (h := norm(x, p)), swiglu(h, p)


def returned_gate(x, r, p):
    return (gate := F.linear(x, p.gate)), F.silu(gate) * F.linear(x, p.up)


def returned_product(x, r, p):
    return (product := F.linear(x, p.up)), product + r


def lora(x, p):
    return F.linear(F.linear(x, p.down), p.lift)


def lora_on_q(x, r, p):
    h = norm(x, p)
    return F.linear(h, p.gate) + 2 * lora(h, p), F.linear(h, p.k)


def lora_on_merged(x, r, p):
    gate, up = (F.linear(x, p.merged) + F.linear(F.linear(x, p.down), p.merged_lift) * 0.5).chunk(2, -1)
    return F.silu(gate) * up + r


def two_adapters(x, r, p):
    return F.linear(x, p.gate, p.bias) + lora(x, p) + lora(x, p) * -3, F.linear(x, p.up, p.bias)


def returned_adapter(x, r, p):
    return F.linear(x, p.up) + (update := lora(x, p)), update


def overwritten_input(x, r, p):
    first = F.linear(x, p.gate)
    return first, F.linear(x.mul_(2), p.up)


def late_weight(x, r, p):
    first = F.linear(x, p.gate)
    return first, F.linear(x, p.up * first.mean())


def fp8(x, weight):
    return dispatcher.fp8_linear(x, weight.codes, weight.scales)


def nvfp4(x, weight):
    return dispatcher.nvfp4_linear(x, weight.codes, weight.scales, alpha=weight.alpha)


def quantised_gate(product, name):
    def run(x, r, p):
        h = norm(x, p)
        return F.silu(product(h, getattr(p, f"{name}0"))) * product(h, getattr(p, f"{name}1")) + r

    return Pattern(run, ["norm silu residual"])


def merged_fp8(name, fusion):
    def run(x, r, p):
        gate, up = fp8(x, getattr(p, f"fp8_{name}")).chunk(2, -1)
        return F.silu(gate) * up

    return Pattern(run, [fusion])


def with_norm(normalise, fusion="norm"):
    return Pattern(lambda x, r, p: F.linear(normalise(x, p).to(x.dtype), p.up), [fusion])


def with_gate(activation, fusion=f"{N}+{N}"):
    return Pattern(lambda x, r, p: activation(F.linear(x, p.gate)) * F.linear(x, p.up), [fusion])


PATTERNS = {
    "everything": Pattern(lambda x, r, p: r + swiglu(norm(x, p), p), ["norm silu residual"]),
    "siblings": Pattern(siblings, [f"norm 576+136+{N}"]),
    "torch's norm": with_norm(lambda x, p: F.rms_norm(x, (K,), p.gain, 0.5)),
    "norm by a sum": Pattern(by_a_sum, ["norm"]),
    "one plus weight": with_norm(lambda x, p: scaled(x, 3.0) * (1 + p.gain.float())),
    "mean subtracted": with_norm(lambda x, p: F.layer_norm(x, (K,), p.gain), ""),
    "norm with a bias": with_norm(lambda x, p: norm(x, p) + p.shift, ""),
    "scaled norm": with_norm(lambda x, p: norm(x, p) * 2, ""),
    "epsilon outside": with_norm(
        lambda x, p: p.gain * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.5), ""
    ),
    "norm of columns": with_norm(lambda x, p: p.gain * x * (x.pow(2).mean(-2, keepdim=True) + 1).rsqrt(), ""),
    "norm of heads": with_norm(lambda x, p: p.gain * scaled(x.unflatten(-1, (4, -1))).flatten(-2), ""),
    "erf GELU": with_gate(F.gelu, "gelu"),
    "tanh GELU": with_gate(lambda gate: F.gelu(gate, approximate="tanh"), "gelu_tanh"),
    "quick GELU": with_gate(lambda gate: gate * torch.sigmoid(1.702 * gate)),
    "clamped gate": with_gate(lambda gate: F.silu(gate.clamp(max=0.5))),
    "merged gate": Pattern(merged_gate, ["silu"]),
    "scaled product": Pattern(lambda x, r, p: r + 0.25 * F.linear(x, p.up), [""]),
    "scaled residual": Pattern(lambda x, r, p: torch.add(F.linear(x, p.up), r, alpha=0.25), [""]),
    "broadcast residual": Pattern(lambda x, r, p: F.linear(x, p.up) + r[:, :1], [""]),
    "wider residual": Pattern(lambda x, r, p: F.linear(x, p.up) + r.float(), [""]),
    "residual in place": Pattern(lambda x, r, p: r.add_(F.linear(x, p.up, p.bias)), ["residual"]),
    "its own input in place": Pattern(
        lambda x, r, p: x.add_(F.linear(norm(x, p), p.square)), ["norm residual"]
    ),
    "two products added": Pattern(
        lambda x, r, p: F.linear(x, p.up) + F.linear(2 * x, p.gate), ["residual", ""]
    ),
    "returned norm": Pattern(returned_norm, ["silu"]),
    "returned gate": Pattern(returned_gate, [f"{N}+{N}"]),
    "returned product": Pattern(returned_product, [""]),
    "LoRA on q": Pattern(lora_on_q, [f"norm {N}+136 addend"]),
    "LoRA on a merged gate": Pattern(lora_on_merged, ["addend silu residual"]),
    "two adapters beside a bias": Pattern(two_adapters, [f"{N}+{N} addend"]),
    "an adapter's result is returned": Pattern(returned_adapter, [f"{N}+8 addend", ""]),
    "an adapter of another input": Pattern(
        lambda x, r, p: F.linear(x, p.up) + lora(2 * x, p), ["residual", "", ""]
    ),
    "tied weights": Pattern(lambda x, r, p: F.silu(F.linear(x, p.up)) * F.linear(x, p.up, p.bias), ["silu"]),
    "overwritten input": Pattern(overwritten_input, ["", ""]),
    "late weight": Pattern(late_weight, ["", ""]),
    "FP8": quantised_gate(fp8, "fp8_"),
    "merged FP8 rows": merged_fp8("rows", "silu"),
    "merged FP8 with one scale": merged_fp8("tensor", "silu"),
    "merged FP8 blocks": merged_fp8("blocks", "silu"),
    "merged FP8 that would cut a block": merged_fp8("cut", ""),
    "Q4_K": quantised_gate(dispatcher.q4k_linear, "q4k_"),
    "NVFP4": quantised_gate(nvfp4, "nvfp4_"),
    "mixed formats": Pattern(
        lambda x, r, p: (fp8(x, p.fp8_0), nvfp4(x, p.nvfp4_0), F.linear(x, p.up), nvfp4(x, p.nvfp4_1)),
        ["", f"{N}+{N}", ""],
    ),
}


@torch.library.custom_op("lt_tuner_tests::negate", mutates_args=["x"])
def negate(x: torch.Tensor) -> None:
    x.neg_()


def negated_corner(y):
    negate(y[:, 1:, 8:24])
    return y


def zeroed_row(y):
    y[0, torch.arange(1, device=y.device)] = 0
    return y


# Ways in which a product's memory may leave a graph, some only after Inductor has dropped a copy.
ESCAPES = {
    "itself": lambda y: y,
    "a view": lambda y: y.unflatten(-1, (2, -1)).transpose(1, 2)[:, 1],
    "a chunk": lambda y: y.chunk(2, -1)[1],
    "its bits": lambda y: y.view(torch.int16),
    "a clone": lambda y: y.clone(),
    "a cat of one": lambda y: torch.cat([y.new_empty(0), y], -2),
    "times ones": lambda y: y * torch.ones_like(y),
    "there and back": lambda y: y.float().to(y.dtype),
    "written by index": zeroed_row,
    "written by an operator": negated_corner,
}


def check_own_storage(compiled, ways, device):
    def function(x, p):
        return [way(F.linear(x, weight)) for way in ways for weight in (p.gate, p.up)]

    x, p = inputs(3, torch.float16, device)[0], parameters(torch.float16, device)
    results, expected = compiled(function)(x, p), function(x, p)
    assert_near(results, expected)
    assert len({each.untyped_storage().data_ptr() for each in results}) == len(results)
    assert all(each.untyped_storage().nbytes() <= 3 * N * 2 for each in results)


_LAYERS = {"norm 64+32+32": 2, "norm silu": 2, "residual": 4}
# The fused calls in a step of each tiny model. Its last norm is fused into its head.
MODEL_FUSIONS = {
    **{key: {**_LAYERS, "norm": 1} for key in ["llama", "qwen2", "qwen3"]},
    "gemma": {"norm 64+32+32": 2, "norm gelu_tanh": 2, "residual": 4, "norm": 1},
    "phi3": {"norm silu": 2, "residual": 4, "norm": 3},
    "gpt2": {"bias_gelu_tanh": 2},
    "bert": {"64+64+64": 2, "residual": 4, "bias_gelu_erf": 3},
    "t5": {"norm 64+64+64": 4, "norm gelu_tanh": 4, "64+64+64+64": 1, "norm": 2, "residual": 10},
}


# For an encoder's two layers on many rows: its family, its type, whether under autocast, and its calls.
ENCODERS = [
    ("bert", torch.float32, False, {"64+64+64": 2, "residual": 4, "bias_gelu_erf": 2}),
    ("vit", torch.float32, False, {"64+64+64": 2, "residual": 4, "bias_gelu_erf": 2}),
    ("bert", torch.bfloat16, False, {"64+64+64": 2, "residual": 4, "": 2}),
    # Its residual is transposed, as the convolution left it.
    ("siglip", torch.float16, False, {"64+64+64": 2, "": 4, "bias_gelu_tanh": 2}),
    ("siglip", torch.float32, True, {"64+64+64": 2, "": 4, "bias_gelu_tanh": 2}),
    ("bert", torch.float32, True, {"64+64+64": 2, "": 4 + 2}),
]


def check_encoder(compiled, capsys, device, family, dtype, autocast, fusions, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 2}
    images = {"image_size": 32, "patch_size": 4}
    torch.manual_seed(0)
    if family == "bert":
        model = BertModel(BertConfig(**sizes, vocab_size=99), add_pooling_layer=False)
    elif family == "vit":
        model = ViTModel(ViTConfig(**sizes, **images), add_pooling_layer=False)
    else:
        model = SiglipVisionModel(SiglipVisionConfig(**sizes, **images, vision_use_head=False))
    for name, each in model.named_parameters():  # so that biases and GELU's curve show
        if "norm" not in name.lower():
            each.data.normal_(std=0.2)
    whole = compiled(model := model.to(device, dtype).eval(), **options)
    for batch in (5, 9)[: 1 + bool(options)]:
        given = (
            torch.randint(99, (batch, 60)) if family == "bert" else torch.randn(batch, 3, 32, 32).to(dtype)
        )
        with torch.autocast(torch.device(device).type, enabled=autocast):
            result, expected = (each(given.to(device))[0].double() for each in (whole, model))
        assert (result - expected).norm() < (
            2e-2 if autocast or dtype.itemsize == 2 else 1e-5
        ) * expected.norm()
    assert shown(capsys) == fusions


_QUANTISED = {"norm 256+128+128": 2, "norm silu": 2, "residual": 4, "norm": 1}
# The same for a wide Llama. In the GGUF file, q has another type than k and v.
QUANTISED_FUSIONS = {
    **dict.fromkeys(["q4k", "nvfp4", "fp8", "int4"], _QUANTISED),
    "gguf": {"norm 256+128+128 q4_k+q6_k+q6_k": 2, "norm silu": 2, "residual": 4, "norm": 1},
}


def quantised_llama(kind, folder, device):
    if kind == "gguf":
        return lt_tuner.load(write_gguf(folder / "model.gguf"), device, torch.float16)
    return lt_tuner.quantize(wide_model("llama").to(device, torch.float16), kind, layers="*_proj")


LORA_FUSIONS = {"norm 256+128+128 addend": 2, "norm addend silu": 2, "addend residual": 4, "norm": 1}


def with_lora(kind, device):
    """A wide Qwen2, whose q, k and v have biases, with PEFT's fp32 adapters on all its layers but k."""
    from peft import LoraConfig, get_peft_model

    model = wide_model("qwen2").to(device, torch.float16)
    for name, each in model.named_parameters():
        each.add_(torch.rand_like(each) * name.endswith("bias"))
    model = lt_tuner.quantize(model, kind, layers="*_proj") if kind != "plain" else model
    targets = [f"{name}_proj" for name in ("q", "v", "o", "gate", "up", "down")]
    config = LoraConfig(r=4, lora_alpha=2, lora_dropout=0.1, target_modules=targets, init_lora_weights=False)
    return get_peft_model(model, config).eval().requires_grad_(False)


def shown(capsys):
    """The calls that LT_TUNER_SHOW_FUSIONS has printed, by fusion."""
    found = Counter()
    for line in capsys.readouterr().err.splitlines():
        count, _, name = line.strip().partition("  ")
        if count.isdigit() and not name.startswith("decode_attention"):
            known = ("norm", *GATES, "residual", "addend", "bias_gelu_erf", "bias_gelu_tanh", "gelu_erf")
            words = (word for word in name.split() if word in known or "+" in word)
            found[" ".join(words)] += int(count)
    return found


def assert_near(results, expected):
    """Within a few roundings, since a fused product has fewer of them."""
    for result, wanted in zip(
        *(each if type(each) in (tuple, list) else [each] for each in (results, expected)), strict=True
    ):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        tolerance = 2**-8 if wanted.dtype == torch.float16 else 2**-6
        assert (result.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def check(whole, function, given, p):
    """The inputs too, which a function may write to."""
    copies = [each.clone() for each in given]
    assert_near(whole(*copies, p), function(*given, p))
    assert_near(copies, given)


def model_step(family, dtype, device):
    """A tiny model whose norms and biases are not ones and zeros, and its arguments."""
    model = tiny_model(family).to(device, dtype).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.rand_like(parameter) - 0.5)
    ids = torch.arange(1, 7, device=device).view(2, 3)
    return model, {
        "input_ids": ids,
        "use_cache": False,
        **({"decoder_input_ids": ids} if family == "t5" else {}),
    }
