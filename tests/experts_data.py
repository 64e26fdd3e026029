"""Layers of experts on which every plan must give the same bits, and the formula one token at a time."""

import torch
import torch.nn.functional as F

from lt_tuner import dispatcher
from tests.helpers import integers
from tests.models import tiny_model

E4M3 = torch.float8_e4m3fn


def layer_inputs(m, hidden, inner, experts, top, dtype=torch.float16, device="cpu"):
    """x, gate_up, down, ids and weights. The gate's values are multiples of 128, where all gates are ReLU."""

    def sparse(*shape):
        return integers(*shape, dtype=dtype, device=device, top=1) * (
            torch.rand(shape, device=device) < 24 / shape[-1]
        )

    gate_up = torch.cat([sparse(experts, inner, hidden) * unit for unit in (128, 2**-9)], 1)
    ids = torch.rand(m, experts, device=device).argsort(1)[:, :top].contiguous()
    weights = 2.0 ** integers(m, top, dtype=torch.float32, device=device, top=1)
    return (
        integers(m, hidden, dtype=dtype, device=device),
        gate_up,
        sparse(experts, hidden, inner),
        ids,
        weights,
    )


def in_fp8(stack, mode):
    """An FP8Weight, and its values."""
    experts, n, k = stack.shape
    down, along = {"tensor": (n, k), "row": (1, k), "128x128": (128, 128)}[mode]
    grid = torch.randint(1, 3, (experts, -(-n // down), -(-k // along)), device=stack.device).float()
    values = stack * grid.repeat_interleave(down, 1).repeat_interleave(along, 2)[:, :n, :k]
    return dispatcher.FP8Weight(stack.to(E4M3), grid), values.to(stack.dtype)


def swiglu_oai(limit, alpha, gate, up):
    gate = gate.clamp(max=limit)
    return gate / (1 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + 1)


def expected_layer(x, gate_up, down, ids, weights, glu=lambda gate, up: F.silu(gate) * up, biases=None):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(ids.flatten().tolist()) & set(range(len(down))):
        first, last = (each[expert] for each in biases) if biases else (0, 0)
        hidden = glu(*(x.double() @ gate_up[expert].double().T + first).chunk(2, -1)).to(x.dtype)
        result = (hidden.double() @ down[expert].double().T + last).to(x.dtype).double()
        for slot in range(ids.shape[-1]):
            total += (result * weights[..., slot, None]).where(ids[..., slot, None] == expert, 0)
    return total.to(x.dtype)


def expected_groups(a, b, ends):
    result = a.new_zeros(len(a), b.shape[2])
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        result[start:end] = a[start:end].double() @ b[group].double()
    return result


def _without_experts(x, gate_up, down, ids, weights):
    ids[::2, 0], ids[1::2, -1] = -1, len(down)
    weights[(ids < 0) | (ids == len(down))] = torch.nan


def _unused_nan(x, gate_up, down, ids, weights):
    ids[ids == 1] = 2
    gate_up[1] = down[1] = torch.nan


def _padded_nan(x, gate_up, down, ids, weights):
    ids[-1], x[-1] = -1, torch.nan


# Each changes `layer_inputs` in place.
ROUTINGS = {
    "even": lambda *given: None,
    "every token on one expert": lambda x, gate_up, down, ids, weights: ids.fill_(len(down) - 1),
    "one expert twice": lambda x, gate_up, down, ids, weights: ids[:, 1].copy_(ids[:, 0]),
    "no expert at all": lambda x, gate_up, down, ids, weights: ids.fill_(len(down)),
    "an id beyond 32 bits": lambda x, gate_up, down, ids, weights: ids[:, 0].add_(2**32),
    "ids of -1 and E": _without_experts,
    "NaN in an unused expert": _unused_nan,
    "NaN in a padded token": _padded_nan,
}


def tiny_mixture(family, dtype=torch.bfloat16, device="cpu", **changes):
    """Its experts weigh enough to show in the logits, and its routers decide clearly."""
    model = tiny_model(family, **changes).requires_grad_(False)
    for name, each in model.named_parameters():
        if ".experts." in name or name.endswith(("gate.weight", "router.weight")):
            each.normal_(0, each.shape[-1] ** -0.5)
    return model.to(device, dtype)


def assert_logits_near(result, expected):
    """By the median token, since rounding can send one to another expert."""
    errors = (result.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.median() < 0.03


def problems_run(dispatcher, op):
    return sum(
        count
        for key, count in dispatcher.stats()["problems"].items()
        if key.removeprefix("fp8_" * op.startswith("experts")).startswith(op)
    )


def with_experts_of(model, quantised):
    """Gives the model's experts the values of their quantised forms."""
    for theirs, ours in zip(model.model.layers, quantised.model.layers, strict=True):
        gate_up, down = ours.mlp.experts.dequantize()
        if model.config.model_type == "gpt_oss":
            gate_up, down = torch.stack(gate_up.mT.chunk(2, -1), -1).flatten(-2), down.mT
        for weight, values in (
            (theirs.mlp.experts.gate_up_proj, gate_up),
            (theirs.mlp.experts.down_proj, down),
        ):
            assert (weight - values).norm() < 0.13 * weight.norm()
            weight.copy_(values)
    return model
