"""The products of a transformers model's linear layers, experts and routers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.problem import FP4, FP8
from lt_tuner.problems.rules import FP8_LINEAR_MODES, OPTION_PARSERS, RULES, parse_op
from lt_tuner.problems.spelling import parse_dtype, parse_scale_mode
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.layers import Layer, linear_layers, sharded
from lt_tuner.workloads.meta_model import build_model

MAX_TOKEN_COUNTS = 1024


def model_demands(
    source: str, tokens: Sequence[range], tp: int, options: ProblemOptions
) -> list[WorkloadEntry]:
    """For each range of M, each layer's problem once, counted by the layers that have it."""
    tokens = list(dict.fromkeys(tokens))
    _check_request(tokens, tp, options)
    findings = Findings(source)
    model = build_model(source, findings)
    layers = list(linear_layers(model, findings))
    if tp > 1:
        layers = sharded(model, layers, tp, findings)
    if options.dtype is None and options.op is None and getattr(model.config, "quantization_config", None):
        findings.note("its quantization_config is not read: pass --dtype or --op for quantised layers")
    if RULES[parse_op(options.op)].has_experts:
        layers = [layer for layer in layers if layer.experts]
    own_dtype = _dtype(model.config, ProblemOptions())
    options = replace(options, dtype=options.dtype or _dtype(model.config, options))
    for layer, count in Counter(layer._replace(name="") for layer in layers).items():
        try:
            # At one M first, so that a range which no layer can have is an error.
            said = _options_for(layer, options, own_dtype)
        except InputError as error:
            findings.refuse("layer", error, count)
            continue
        for rows in tokens:
            findings.add(make_problem((rows, layer.n, layer.k), said), count)
    return findings.finish("it has no linear layer that can be tuned")


def _check_request(tokens: Sequence[range], tp: int, options: ProblemOptions) -> None:
    """Before the seconds that building a model takes."""
    if not 1 <= len(tokens) <= MAX_TOKEN_COUNTS:
        raise InputError(f"--model needs --tokens, with at most {MAX_TOKEN_COUNTS:,} counts or ranges")
    if tp < 1:
        raise InputError(f"--tp must be a positive whole number, not {tp}")
    if not RULES[op := parse_op(options.op)].has_tokens:
        raise InputError(f"--model gives products of tokens and weights, which {op} is not")
    if RULES[op].has_experts and not RULES[op].has_top_k:
        raise InputError("--model gives a layer of experts as one problem: choose the operation experts")
    for name, parse in OPTION_PARSERS.items():
        if (value := getattr(options, name)) is not None:
            parse(value)


def _dtype(config: Any, options: ProblemOptions) -> str | None:
    """The model's own, or None where the operation's default must stand in."""
    taken = RULES[parse_op(options.op)].x_dtypes
    if FP4 in taken or (not taken and parse_scale_mode(options.scale_mode or "none") != "none"):
        return None
    dtype = parse_dtype(config.dtype or config.get_text_config().dtype or "fp32")
    return dtype if dtype in taken or not taken else None


def _options_for(layer: Layer, options: ProblemOptions, own_dtype: str | None) -> ProblemOptions:
    if layer.experts or layer.is_router:
        said = _in_a_mixture(layer, options, own_dtype)
        make_problem((1, layer.n, layer.k), said)
        return said
    plain = make_problem((1, layer.n, layer.k), options)
    return replace(
        options,
        # Quantised weights are stored anew, in their operation's layout.
        layout=options.layout
        or (layer.layout if RULES[plain.op].is_dense and plain.dtype != "int8" else None),
        epilogue=options.epilogue or ("bias" if layer.has_bias and _takes_bias(plain) else None),
    )


def _in_a_mixture(layer: Layer, options: ProblemOptions, own_dtype: str | None) -> ProblemOptions:
    """Routers are never quantised, and experts only to FP8."""
    sizes = {"experts": layer.experts, "top_k": layer.top_k, "fusion": layer.gate}
    if RULES[parse_op(options.op)].has_experts:
        return replace(options, **sizes)
    others = make_problem("1x256x256", options)  # as the model's other layers are
    dtype = others.dtype if others.dtype in ("fp16", "bf16", "fp32", "tf32") else own_dtype
    if layer.is_router:
        epilogue = "bias" if layer.has_bias else None
        return ProblemOptions(
            dtype="fp32" if layer.is_fp32 else dtype, layout=layer.layout, epilogue=epilogue
        )
    is_fp8 = others.dtype_b in FP8 and others.scale_mode in FP8_LINEAR_MODES
    return ProblemOptions(
        op="experts", dtype=dtype, scale_mode=others.scale_mode if is_fp8 else None, **sizes
    )


def _takes_bias(problem: Problem) -> bool:
    """Otherwise the caller adds it afterwards."""
    return problem.dtype != "int8" and RULES[problem.op].x_dtypes != (FP4,)
