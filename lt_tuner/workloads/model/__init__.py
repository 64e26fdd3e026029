"""The products of a transformers model's linear layers, experts and routers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.experts import EXPERTS, FP8_EXPERTS, experts_problem, may_round
from lt_tuner.problems.formats import FORMAT_SPECS, MIXED, WEIGHT_MODES
from lt_tuner.problems.fusion import SWIGLU_OAI
from lt_tuner.problems.problem import FP4, storage_dtype
from lt_tuner.problems.rules import FP8_LINEAR_MODES, OPTION_PARSERS, RULES, parse_op
from lt_tuner.problems.spelling import parse_dtype, parse_scale_mode
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.model.layers import Layer, linear_layers
from lt_tuner.workloads.model.merging import as_engines_store, merged_siblings
from lt_tuner.workloads.model.meta_model import Formats, build_model
from lt_tuner.workloads.model.sharding import sharded

MAX_TOKEN_COUNTS = 1024

_HALVES = ("fp16", "bf16")
_FLOATS = (*_HALVES, "fp32", "tf32", "fp16x3")


def model_entries(
    source: str, tokens: Sequence[range], tp: int, options: ProblemOptions, merged: bool, fused: bool
) -> list[WorkloadEntry]:
    """Returns each problem once for each range of M, counted by the layers that have it."""
    tokens = list(dict.fromkeys(tokens))
    _check_request(tokens, options)
    if fused and (merged or tp > 1):
        raise InputError(
            "--fused is for the compiler's backend on one card, and goes with neither --merged nor --tp"
        )
    findings = Findings(source)
    meta = build_model(source, findings)
    from lt_tuner.workloads.model.trial import check_rows  # which needs torch at once

    layers = list(linear_layers(meta.model, findings))
    if RULES[parse_op(options.op)].has_experts:
        layers = [layer for layer in layers if layer.experts]
    check_rows(meta.model, layers, findings)
    formats = None if _chooses_weights(options) else meta.formats
    if formats:
        layers = list(_with_formats(layers, formats, findings, fused))
    if merged:
        layers = list(as_engines_store(layers, findings))
    if tp > 1:
        layers = sharded(meta.model, layers, tp, findings, as_engines=merged)
    if merged:
        layers = merged_siblings(layers)
    own_dtype = parse_dtype(meta.dtype or ("bf16" if formats else "fp32"))
    options = replace(options, dtype=options.dtype or _dtype(own_dtype, bool(meta.dtype), options, findings))
    said = _options_by_layer(layers, options, own_dtype, findings)
    if fused:
        from lt_tuner.workloads.model.fusing import fused_problems

        linear = {each: said[each] for each in said if not each.experts}
        for problem, count in fused_problems(meta.model, options.dtype, linear, tokens, source):
            findings.add(problem, count)
        said = {each: said[each] for each in said if each.experts}
    for (n, k, own), count in Counter((layer.n, layer.k, said[layer]) for layer in said).items():
        for rows in tokens:
            findings.add(make_problem((rows, n, k), own), count)
    return findings.finish("it has no linear layer that can be tuned")


def _check_request(tokens: Sequence[range], options: ProblemOptions) -> None:
    """Refuses bad options before the seconds that building a model takes."""
    if not 1 <= len(tokens) <= MAX_TOKEN_COUNTS:
        raise InputError(f"--model needs --tokens, with at most {MAX_TOKEN_COUNTS:,} counts or ranges")
    if not RULES[op := parse_op(options.op)].has_tokens:
        raise InputError(f"--model gives products of tokens and weights, which {op} is not")
    if RULES[op].has_experts and not RULES[op].has_top_k:
        raise InputError("--model gives a layer of experts as one problem: choose the operation experts")
    for name, parse in OPTION_PARSERS.items():
        if (value := getattr(options, name)) is not None:
            parse(value)


def _chooses_weights(options: ProblemOptions) -> bool:
    """Whether the user has said what the checkpoint's settings would."""
    return bool(options.op or options.scale_mode) or parse_dtype(options.dtype or "fp32") not in _FLOATS


def _with_formats(
    layers: Sequence[Layer], formats: Formats, findings: Findings, fused: bool
) -> Iterator[Layer]:
    for layer in layers:
        # A checkpoint holds each expert's matrices as linear layers.
        name = layer.name + ".0.gate_proj" * bool(layer.experts)
        found = None if layer.is_router else formats(name, layer.is_head)
        if found is None or found.op:
            yield layer._replace(format=found)
        elif fused:
            raise InputError(
                f"{findings.name}: lt-tuner has no product for {layer.name}, which is {found.name}"
            )
        else:
            findings.skip("layer", f"in {found.name}, for which lt-tuner has no product", example=layer.name)


def _dtype(own: str, is_named: bool, options: ProblemOptions, findings: Findings) -> str | None:
    """Returns the type of x, or None where the operation's default must stand in."""
    taken = RULES[parse_op(options.op)].x_dtypes
    if FP4 in taken or (not taken and parse_scale_mode(options.scale_mode or "none") != "none"):
        return None
    dtype = own if own in taken or not taken else taken[0]
    if not is_named or dtype != own:
        cause = f"{options.op} does not take {own}" if is_named else "it names no dtype"
        findings.note(
            f"{cause}, so {dtype} is assumed: pass --dtype, or else `lt_tuner.autotune` finds the real one"
        )
    return dtype


def _options_by_layer(
    layers: Sequence[Layer], options: ProblemOptions, own_dtype: str, findings: Findings
) -> dict[Layer, ProblemOptions]:
    found = {}
    for layer in layers:
        own = options
        if layer.format:  # a layer narrows x to bf16 if its format does not take that type
            dtype = storage_dtype(parse_dtype(options.dtype))
            dtype = dtype if dtype in RULES[parse_op(layer.format.op)].x_dtypes else "bf16"
            own = replace(options, op=layer.format.op, scale_mode=layer.format.scale_mode, dtype=dtype)
        try:
            # At one M first, so that a range which no layer can have is an error.
            found[layer] = _options_for(layer, own, own_dtype)
        except InputError as error:
            findings.refuse("layer", error)
    return found


def _options_for(layer: Layer, options: ProblemOptions, own_dtype: str) -> ProblemOptions:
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


def _in_a_mixture(layer: Layer, options: ProblemOptions, own_dtype: str) -> ProblemOptions:
    """Returns the options of a router, which is never quantised, or of experts."""
    epilogue = "bias" if layer.has_bias else None
    sizes = {"experts": layer.experts, "top_k": layer.top_k, "epilogue": epilogue}
    if RULES[parse_op(options.op)].has_experts:
        return replace(options, **sizes, fusion=f"{options.fusion or ''} {layer.glu}")
    others = make_problem("1x256x256", options)  # as the model's other layers are
    dtype = others.dtype if others.dtype in _FLOATS else own_dtype
    if layer.is_router:
        return ProblemOptions(
            dtype="fp32" if layer.is_fp32 else dtype, layout=layer.layout, epilogue=epilogue
        )
    mode = others.scale_mode if others.scale_mode in WEIGHT_MODES else "none"
    modes: tuple[str, ...] = (mode, mode)
    if layer.format and mode not in FP8_LINEAR_MODES and layer.glu != SWIGLU_OAI:
        modes += (mode,)  # checkpoints have gate and up apart, and only FP8's are joined
    modes = (layer.format and layer.format.stack_modes) or modes
    problem = experts_problem(
        (1, layer.n, layer.k), dtype, layer.experts, layer.top_k, str(layer.glu), modes, layer.has_bias
    )
    rounds = may_round(problem) and others.op != FORMAT_SPECS["fp8"].plain_op
    return ProblemOptions(
        op=FP8_EXPERTS if rounds else EXPERTS,
        dtype=dtype if dtype in _HALVES or mode == "none" else "bf16",
        scale_mode=None if problem.scale_mode == MIXED else mode,
        fusion=problem.fusion,
        **sizes,
    )


def _takes_bias(problem: Problem) -> bool:
    return problem.dtype != "int8" and RULES[problem.op].x_dtypes != (FP4,)
