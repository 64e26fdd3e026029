"""The options that commands share."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from glob import glob
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lt_tuner.errors import InputError
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.problem import BITS, EPILOGUES
from lt_tuner.problems.rules import RULES

if TYPE_CHECKING:
    from lt_tuner.workloads import Workload

_MODEL_FILES = ("*config.json", "tokenizer*", "*.safetensors*", "*model*.bin", "*.gguf")

OUT_NAMES = ("--out", "--output", "-o")


def option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **settings)


Cache = Annotated[
    Path | None, option("DIR", "Where records are. Default: $LT_TUNER_CACHE, or your own cache.")
]
Card = Annotated[str | None, option("NAME", "Use only the records of this card, such as H200.")]
Shipped = Annotated[bool, typer.Option(help="Include the records that come with lt-tuner.")]
TotalBudget = Annotated[float | None, option("SECONDS", "Time for all problems; the costliest go first.")]
Device = Annotated[str, option("INDEX", "The GPU to use.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Heading -> option -> (metavar, help). A switch has no metavar.
_PROBLEM_HELP = {
    "Problems": {
        "shape": (
            "MxNxK",
            "The product (M, K) @ (K, N). M may be a range, such as 1-512. nvfp4_gemv also takes MxK, and "
            "cumsum the tensor's shape. May be repeated.",
        ),
        "from": ("FILE", "Shapes as CSV, JSON or a list, a profiler trace, or a cuBLASLt or TunableOp log."),
        "model": ("NAME", "A transformers model: a Hub name, a folder, a config.json or a GGUF file."),
    },
    "With --model": {
        "tokens": ("LIST", "Tokens in one step, which is M, such as 1,8,32 or 1-512. Default: 1."),
        "tp": ("COUNT", "The number of tensor-parallel GPUs. Default: 1."),
        "merged": ("", "Merge QKV, and the gate and up projections, as vLLM and SGLang do."),
        "fused": ("", "Fuse products as torch.compile's lt_tuner backend does."),
    },
    "Operation and types": {
        "op": ("NAME", f"{', '.join(RULES)}. Default: matmul. linear is matmul with layout nt."),
        "dtype": ("TYPE", f"The operands' type: {', '.join(BITS)}. Default: fp16."),
        "out_dtype": ("TYPE", "The result's type. Default: the operands'; bf16 for FP8; int32 for int8."),
        "layout": (
            "XY",
            "nn, nt, tn or tt; t is transposed, and F.linear is nt. Default: nn; nt for 8 bits.",
        ),
        "epilogue": ("NAME", f"{', '.join(EPILOGUES)}. Default: none."),
        "batch": ("COUNT", "The number of products in a strided batch. Default: 1."),
    },
    "For some operations": {
        "dtype_b": ("TYPE", "FP8: the second operand's type, fp8_e4m3 (default) or fp8_e5m2."),
        "scale_mode": (
            "MODE",
            "FP8 and FP4: tensor (FP8's default), row, 1x128, 128x128, mxfp8 or nvfp4. "
            "int4: g128 (default), g64 or g32, each also with _desc_act, or q4_0.",
        ),
        "fast_accum": ("", "FP8: accumulate faster and less precisely."),
        "scale_layout": ("NAME", "NVFP4: how the scales are stored, plain (default) or tiled."),
        "fusion": (
            "LIST",
            "Fused products: any of norm; QKV's widths, such as 4096+1024+1024, or a GLU's activation "
            "(silu, gelu, gelu_tanh); and residual. Experts: the activation. decode_attention: query and key "
            "heads, such as 32/8, and any of norm, rope, mask, bias, soft_cap and sinks.",
        ),
        "experts": ("COUNT", "Experts and grouped_matmul: the number of experts or groups."),
        "top_k": ("COUNT", "Experts: the number that each token is routed to."),
        "dim": ("INDEX", "cumsum: the dimension to sum along. Default: -1."),
    },
}


def _problem_parameter(heading: str, name: str, metavar: str, help: str) -> Parameter:
    kind = {"shape": list[str], "from": list[Path]}.get(name, str if metavar else bool)
    described = option(metavar, help, f"--{name.replace('_', '-')}", rich_help_panel=heading)
    annotation = Annotated[kind | None, described]  # type: ignore[valid-type]
    name = "files" if name == "from" else name
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def takes_problems(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the problem options to a command, which reads them with `workload` and `problem_options`."""
    own = signature(command).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        command(**{name: given[name] for name in own})

    shared = [
        _problem_parameter(heading, name, *described)
        for heading, group in _PROBLEM_HELP.items()
        for name, described in group.items()
    ]
    run.__signature__ = Signature([*own.values(), *shared])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {each.name: each.annotation for each in shared}
    return run


def problem_options(context: typer.Context) -> ProblemOptions:
    """Gathers a command's parameters that are named after the fields of ProblemOptions."""
    return ProblemOptions(**{field.name: context.params[field.name] for field in fields(ProblemOptions)})


def workload(context: typer.Context) -> "Workload":
    from lt_tuner.workloads import Workload

    given = context.params
    return Workload(
        shapes=given["shape"] or (),
        files=[*(given.get("paths") or ()), *(given["files"] or ())],
        model=given["model"],
        tokens=given["tokens"],
        tp=given["tp"],
        merged=bool(given["merged"]),
        fused=bool(given["fused"]),
        batch_invariant=given.get("batch_invariant", False),
    )


def check_destinations(context: typer.Context, *paths: Path | None) -> None:
    """Refuses an output path that is unwritable, is one of the command's inputs, or is given twice."""
    from lt_tuner.store.output_file import check_writable, replaced_file

    inputs = workload(context)
    taken = {replaced_file(each): "it is also given to --from" for each in inputs.files}
    if inputs.model is not None:
        taken |= {replaced_file(each): "it is a part of --model" for each in _model_files(inputs.model)}
    for path in filter(None, paths):
        check_writable(path)
        if (file := replaced_file(path)) and file in taken:
            raise InputError(f"cannot write {path}: {taken[file]}")
        taken[file] = "it is given for two outputs"


def _model_files(model: str | os.PathLike[str]) -> list[Path]:
    path = Path(os.path.expanduser(model))
    folder = path.parent if os.path.isfile(path) else path
    return [path, *(folder / name for pattern in _MODEL_FILES for name in glob(pattern, root_dir=folder))]
