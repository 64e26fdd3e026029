"""Passes over a model that has no weights, to see what its layers are given."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from typing import Any, NoReturn

import torch

from lt_tuner.adapters.huggingface import is_experts
from lt_tuner.adapters.pytorch.dynamo import FakeTensorMode, aot_function
from lt_tuner.errors import InputError, first_line
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.model.layers import Layer
from lt_tuner.workloads.model.meta_model import quiet

ADVICE = "`lt-tuner run` or `lt_tuner.autotune` finds the problems that really run"

_TOKENS = 7


class _TracedError(Exception):
    """Carries the graph out, which is not to be run."""


def check_rows(model: Any, layers: Sequence[Layer], findings: Findings) -> None:
    """Notes which layers do not multiply one row for each token."""
    if reason := _obstacle(model):
        findings.note(f"--tokens sets M for every layer, but {reason}: {ADVICE}")
        return
    rows: dict[str, int] = {}

    def note(name: str, module: object, arguments: Sequence[torch.Tensor]) -> None:
        rows[name] = prod(arguments[0].shape[:-1]) if arguments else _TOKENS

    with ExitStack() as hooks:
        for layer in layers:
            module = model.get_submodule(layer.name)
            hooks.enter_context(module.register_forward_pre_hook(partial(note, layer.name)))
        try:
            with _without_experts(model), FakeTensorMode(allow_non_fake_inputs=True):
                model(torch.zeros(1, _TOKENS, dtype=torch.long, device="meta"))
        except Exception:  # it needs real values, or other inputs
            findings.note(
                f"a trial pass failed, so it is only assumed that every layer sees --tokens rows: {ADVICE}"
            )
            return
    if others := [layer.name for layer in layers if rows.get(layer.name) != _TOKENS]:
        findings.note(
            f"--tokens sets M for every layer, but {len(others):,}, such as {others[0]}, "
            f"see another M or no text at all: {ADVICE}"
        )


def decode_graph(model: Any, tokens: int, source: str) -> torch.fx.Graph:
    """Traces one decode step of so many sequences to the operators that the backend's pass sees."""
    from lt_tuner.adapters.pytorch.inductor import config, select_decomp_table

    if reason := _obstacle(model):
        raise InputError(f"--fused cannot follow {source}, since {reason}: {ADVICE}")

    def step(tensors: dict[str, Any], ids: torch.Tensor) -> Any:
        return torch.func.functional_call(model, tensors, ids).to_tuple()[0]

    fake = FakeTensorMode(allow_non_fake_inputs=True).from_tensor  # for the constants that a model makes
    tensors = {
        name: fake(each.detach()) for name, each in (*model.named_parameters(), *model.named_buffers())
    }

    def stop(gm: torch.fx.GraphModule, example_inputs: object) -> NoReturn:
        raise _TracedError(gm.graph)

    try:
        # Coordinate descent would turn a product of one row into a sum, which the backend prevents too.
        with _without_experts(model), config.patch(coordinate_descent_tuning=False):
            ids = torch.zeros(tokens, 1, dtype=torch.long, device="meta")
            aot_function(step, stop, decompositions=select_decomp_table())(tensors, fake(ids))
    except _TracedError as traced:
        graph: torch.fx.Graph = traced.args[0]
    except Exception as error:
        raise InputError(f"--fused cannot follow {source} ({first_line(error)}): {ADVICE}") from None
    return graph


def _obstacle(model: Any) -> str:
    if getattr(model.config, "is_encoder_decoder", False):
        return "its encoder and its decoder see different M"
    return "" if model.main_input_name == "input_ids" else f"it takes {model.main_input_name}, and not tokens"


@contextmanager
def _without_experts(model: Any) -> Iterator[None]:
    """Replaces the forwards of the layers of experts, which need a real routing."""
    layers = list(filter(is_experts, model.modules()))
    for layer in layers:
        layer.forward = lambda x, ids, weights: x * weights.sum(-1, keepdim=True).to(x.dtype)
    try:
        with quiet(), torch.no_grad():
            yield
    finally:
        for layer in layers:
            del layer.forward
