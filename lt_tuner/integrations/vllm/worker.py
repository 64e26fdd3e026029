"""Takes part in a vLLM worker's start: it takes layers as the model loads, and routes torch in captures."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from hashlib import sha256
from math import inf
from typing import Any

import torch

from lt_tuner.adapters import vllm
from lt_tuner.adapters.pytorch.inductor import source_hash
from lt_tuner.cuda.device import card
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import first_line
from lt_tuner.integrations.torch.route_torch import SWITCH_OF_RUN, route_torch
from lt_tuner.integrations.vllm import LOG, experts, int4, linear
from lt_tuner.integrations.vllm.ahead import PROMPT_SIZES, prepare
from lt_tuner.integrations.vllm.graph import FusionPass
from lt_tuner.integrations.vllm.verdict import Engine, Left, Taken

_NO_GRAPH = Left("no graph is compiled for as few tokens as suit ours")
_HOOK = "joint_custom_pre_pass"  # before vLLM's own passes, which then find what they would without us


def attach(worker: Any) -> None:
    """Wraps the worker's loading and its capture of CUDA graphs."""
    config, load, warm_up = worker.vllm_config, worker.load_model, worker.compile_or_warm_up_model
    compilation = config.compilation_config
    if vllm.offloads_weights(config):
        return LOG.info("lt-tuner stands aside, as weights are offloaded")
    settings, is_invariant = compilation.inductor_compile_config, vllm.is_batch_invariant()
    has_room = isinstance(settings.get(_HOOK), FusionPass | None) and isinstance(
        config.additional_config, dict
    )
    # What is fused depends on the number of tokens, and so would a row's bits.
    may_fuse = vllm.compiles_with_inductor(config) and has_room and not is_invariant

    def load_model(*arguments: Any, **keywords: Any) -> Any:
        if not _is_nvidia(worker.device):
            LOG.info("lt-tuner stands aside, as %s is no NVIDIA GPU", worker.device)
            return load(*arguments, **keywords)
        SWITCH_OF_RUN.undo()  # it would slow every step that is not captured
        engine = Engine(config, worker.device, _is_hopper(worker.device), is_invariant, may_fuse)
        if may_fuse:  # now, since the model copies the settings as it is built
            settings[_HOOK] = FusionPass(compilation.cudagraph_capture_sizes or (), worker.device)
        with nullcontext() if int4.objection_to(engine) else vllm.preferring(int4.Int4LinearKernel):
            result = load(*arguments, **keywords)
        _take_layers(worker.get_model(), engine)
        worker.compile_or_warm_up_model = partial(_capture, engine, warm_up)
        return result

    worker.load_model = load_model
    return None


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def _is_hopper(device: torch.device) -> bool:
    return card(device.index).has_wgmma


def _take_layers(model: torch.nn.Module, engine: Engine) -> None:
    # vLLM would compile the small functions that a probe calls.
    with vllm.set_current_vllm_config(engine.config), torch.compiler.set_stance("force_eager"):
        verdicts = {name: _take(layer, engine) for name, layer in _layers_of(model).items()}
    if vllm.compiles(engine.config):
        in_graph = {
            name: each for name, each in verdicts.items() if isinstance(each, Taken) and each.graph_bytes
        }
        fewest = _split_compile_range(engine, list(in_graph.values())) if engine.fuses else inf
        verdicts |= {name: _NO_GRAPH for name, each in in_graph.items() if (each.most_tokens or inf) < fewest}
    if isinstance(extras := engine.config.additional_config, dict):
        # vLLM's compile cache knows nothing of plugins, but its key has this.
        extras["lt_tuner"] = sha256(source_hash() + repr(verdicts).encode()).hexdigest()
    LOG.info("lt-tuner %s", _summary(Counter(verdicts.values())))


def _layers_of(model: torch.nn.Module) -> dict[str, Any]:
    """The modules that multiply. Embeddings do where no other is the head, as in Gemma."""
    modules = dict(model.named_modules())
    has_head = any(isinstance(each, vllm.ParallelLMHead) for each in modules.values())
    kinds = (
        vllm.LinearBase,
        vllm.RoutedExperts,
        vllm.ParallelLMHead if has_head else vllm.VocabParallelEmbedding,
    )
    return {name: each for name, each in modules.items() if isinstance(each, kinds)}


def _take(layer: Any, engine: Engine) -> Taken | Left:
    try:
        if isinstance(layer, vllm.RoutedExperts):
            return experts.take(layer, engine)
        return int4.verdict_on(layer, engine) or linear.take(layer, engine)
    except Exception as error:  # as when a name has moved, or vLLM's kernel refuses a probe
        return Left(f"examining them failed: {first_line(error)}")


def _split_compile_range(engine: Engine, taken: list[Taken]) -> int:
    """Has vLLM compile a graph for few tokens, and returns how many. The graph for more stays its own."""
    compilation, weights = engine.config.compilation_config, Counter[int | None]()
    for each in taken:
        weights[each.most_tokens] += each.graph_bytes
    # Each range costs a compilation, so only the layers with the most bytes get one.
    if weights and (most := weights.most_common(1)[0][0]) and most < engine.most_tokens:
        compilation.compile_ranges_endpoints = sorted({*compilation.compile_ranges_endpoints, most})
    return int(min(compilation.compile_ranges_endpoints))


def _summary(verdicts: Counter[Taken | Left]) -> str:
    taken, left = (
        ", ".join(each.counted(count) for each, count in verdicts.items() if isinstance(each, kind))
        for kind in (Taken, Left)
    )
    return f"takes {taken or 'no layer'}; it leaves {left or 'no layer'} to vLLM"


def _capture(engine: Engine, warm_up: Callable[[], Any]) -> Any:
    """Captures with torch's products routed, so that vLLM's own layers replay their tuned plans too."""
    before = DISPATCHER.counts.misses()
    DISPATCHER.warms_up = True
    try:
        with nullcontext() if engine.is_invariant else route_torch():
            result = warm_up()
    finally:
        DISPATCHER.warms_up = False
    largest = max(engine.config.compilation_config.cudagraph_capture_sizes or [0])
    for entry in DISPATCHER.counts.untuned(before):
        if entry.problem.m <= largest:
            DISPATCHER.counts.on_captured(entry.problem)
    # vLLM's profiling run has shown which products a prompt brings to our untuned kernels.
    problems = {each.problem for each in before if each.by_default and each.problem}
    of_prompts = [each for each in problems if each.m == engine.most_tokens]
    sizes = [each for each in PROMPT_SIZES if largest < each < engine.most_tokens]
    prepare(DISPATCHER.plan_ahead, of_prompts, sizes, engine.device)
    return result
