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
from lt_tuner.problems.problem import EPILOGUES
from lt_tuner.problems.rules import RULES

if TYPE_CHECKING:
    from lt_tuner.workloads import Workload

_MODEL_FILES = ("*config.json", "tokenizer*", "*.safetensors*", "*model*.bin", "*.gguf")


def _problem(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Problems", show_default=False)


Shapes = Annotated[
    list[str] | None,
    _problem(
        "--shape",
        metavar="MxNxK",
        help="(M, K) @ (K, N), where M may be a range such as 1-512; "
        "MxK for a matrix times a vector; the tensor's for a scan. May be repeated.",
    ),
]
Files = Annotated[
    list[Path] | None,
    _problem(
        "--from",
        metavar="FILE",
        help="A table or list of shapes, TunableOp's CSV, a cuBLASLt log, a profiler trace, or our JSON.",
    ),
]
Model = Annotated[
    str | None,
    _problem(
        metavar="NAME", help="A transformers model: a directory, a config.json, a GGUF file or a hub name."
    ),
]
Tokens = Annotated[
    str | None, _problem(metavar="LIST", help="The model's values of M, such as 1,8,32 or 1-512 (default 1).")
]
Tp = Annotated[str | None, _problem(metavar="COUNT", help="GPUs that share each of the model's layers.")]
Merged = Annotated[
    bool | None,
    _problem("--merged", help="The model as vLLM and SGLang run it: q, k and v merged, and gate and up."),
]
Fused = Annotated[
    bool | None, _problem("--fused", help="The model as torch.compile's lt_tuner backend runs it.")
]
Op = Annotated[
    str | None, _problem(help=f"One of {', '.join(RULES)}; the first by default. linear has layout nt.")
]
Dtype = Annotated[
    str | None,
    _problem(help="fp16 (default), bf16, fp32, tf32, int8, fp8_e4m3, fp8_e5m2, fp4_e2m1, int32 or int64."),
]
DtypeB = Annotated[str | None, _problem(help="The type of b, for FP8 only: fp8_e4m3 (default) or fp8_e5m2.")]
Layout = Annotated[
    str | None,
    _problem(
        help="How a and b are stored: nn (default), nt (F.linear's; default for FP8 and int8), tn or tt."
    ),
]
OutDtype = Annotated[
    str | None, _problem(help="By default the operands' type; bf16 for FP8; int32 for int8.")
]
ScaleMode = Annotated[
    str | None, _problem(help="tensor (default for FP8), row, 1x128, 128x128, mxfp8 or nvfp4.")
]
FastAccum = Annotated[bool | None, _problem("--fast-accum", help="FP8's faster, less precise accumulation.")]
Epilogue = Annotated[str | None, _problem(help=f"One of {', '.join(EPILOGUES)}; the first by default.")]
Batch = Annotated[str | None, _problem(metavar="COUNT", help="Products in one strided batch (default 1).")]
ScaleLayout = Annotated[str | None, _problem(help="For the nvfp4 operations: plain (default) or tiled.")]
Dim = Annotated[str | None, _problem(metavar="INDEX", help="For a scan: the dimension (default -1).")]
Fusion = Annotated[
    str | None,
    _problem(
        help="For the fused operations, a list: norm; widths such as 4096+1024+1024, or a gate "
        "(silu, gelu, gelu_tanh); residual. For experts, the gate."
    ),
]
Experts = Annotated[
    str | None, _problem(metavar="COUNT", help="For experts and grouped_matmul: how many there are.")
]
TopK = Annotated[str | None, _problem(metavar="COUNT", help="For experts: how many each token has.")]

Cache = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Default: LT_TUNER_CACHE, else your cache directory.", show_default=False
    ),
]
Card = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Only the cache files with this in their name, such as H200."),
]
TotalBudget = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="For all problems, of which the costliest come first.")
]
OUT_NAMES = ("--out", "--output", "-o")
Device = Annotated[str, typer.Option(metavar="INDEX", help="Which GPU.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


_PROBLEM_OPTIONS = {
    "shape": Shapes,
    "files": Files,
    "model": Model,
    "tokens": Tokens,
    "tp": Tp,
    "merged": Merged,
    "fused": Fused,
    "op": Op,
    "dtype": Dtype,
    "dtype_b": DtypeB,
    "layout": Layout,
    "out_dtype": OutDtype,
    "scale_mode": ScaleMode,
    "fast_accum": FastAccum,
    "epilogue": Epilogue,
    "batch": Batch,
    "scale_layout": ScaleLayout,
    "dim": Dim,
    "fusion": Fusion,
    "experts": Experts,
    "top_k": TopK,
}


def takes_problems(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the problem options to a command, which reads them with `workload` and `problem_options`."""
    own = signature(command).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        command(**{name: given[name] for name in own})

    shared = (
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _PROBLEM_OPTIONS.items()
    )
    run.__signature__ = Signature([*own.values(), *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, **_PROBLEM_OPTIONS}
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
    """Each must be writable, and be neither one of the command's inputs nor another of its outputs."""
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
