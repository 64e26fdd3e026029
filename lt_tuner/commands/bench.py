from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import say
from lt_tuner.commands.options import option
from lt_tuner.errors import InputError, printable
from lt_tuner.problems import spelling
from lt_tuner.reports.units import duration, ratio, three_digits

if TYPE_CHECKING:
    from lt_tuner.checks.bench import Comparison, Timing

_MOST_SEQUENCES, _MOST_TOKENS = 4096, 2**20
_HEADINGS = (
    "batch",
    "with",
    "tokens a second",
    "gain",
    "first token",
    "memory",
    "of bandwidth",
    "first call",
)


def bench(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A name on the Hub, a folder or a GGUF file.")
    ],
    batch: Annotated[
        list[str] | None, option("SIZES", "Sequences at once, such as 1,8,32. Default: 1.")
    ] = None,
    prompt: Annotated[str | None, option("COUNT", "Random tokens in each prompt. Default: 128.")] = None,
    text: Annotated[str | None, option("WORDS", "A prompt to use instead, whose answer is shown.")] = None,
    new_tokens: Annotated[str, option("COUNT", "Tokens to generate.")] = "256",
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the model's config.")
    ] = False,
    quantize: Annotated[str | None, option("FORMAT", "Quantise it first, as to fp8 or int4.")] = None,
    dtype: Annotated[
        str | None, option("TYPE", "bf16 or fp16. Default: the model's if it is one, or bf16.")
    ] = None,
    gguf_file: Annotated[str | None, option("NAME", "One of several GGUF files in MODEL.")] = None,
    device: options.Device = "0",
    as_json: options.Json = False,
) -> None:
    """Time a model's generation, with and without lt-tuner.

    It generates greedily. Stock is model.generate, with any quantised layers decoded.
    """
    sizes = [each for given in batch or ["1"] for each in given.split(",")]
    batches = list(dict.fromkeys(_count("--batch", each, 1, _MOST_SEQUENCES) for each in sizes))
    length, count = (
        _count("--prompt", prompt or "128", 1, _MOST_TOKENS),
        _count("--new-tokens", new_tokens, 2, _MOST_TOKENS),
    )
    if text is not None and (prompt or random_weights):
        raise InputError("--text goes with neither --prompt nor --random-weights")
    if dtype and (dtype := spelling.parse_dtype(dtype)) not in ("bf16", "fp16"):
        raise InputError(f"--dtype must be bf16 or fp16, not {dtype}")
    if random_weights and gguf_file:
        raise InputError("--random-weights reads no GGUF file: name the original model and add --quantize")
    import lt_tuner
    from lt_tuner.api import device_index
    from lt_tuner.checkpoints.load import require_transformers
    from lt_tuner.commands.tables import print_json, print_table
    from lt_tuner.cuda.device import card, require_gpu
    from lt_tuner.formats.spec import DTYPE_NAMES, HALVES, TORCH_DTYPES
    from lt_tuner.nn.quantize import parse_format

    format, gpu = quantize and parse_format(quantize), require_gpu(device_index(device))
    require_transformers("bench")
    from lt_tuner.checkpoints.random_weights import random_model
    from lt_tuner.checks.bench import compare

    chosen = TORCH_DTYPES[dtype] if dtype else None
    if random_weights:
        loaded = random_model(model, gpu, chosen)
    elif (loaded := lt_tuner.load(model, gpu, chosen, gguf_file=gguf_file)).dtype not in HALVES:
        del loaded  # `to` would round RoPE's frequencies too
        loaded = lt_tuner.load(model, gpu, "bfloat16", gguf_file=gguf_file)
    if format:
        lt_tuner.quantize(loaded, format)
    found = compare(loaded, batches, length if text is None else text, count, say)
    facts = {"model": model, "dtype": DTYPE_NAMES[loaded.dtype], "card": card(gpu.index).name}
    if as_json:
        print_json(facts | asdict(found))
        return
    heading = "{model} in {dtype} on {card}".format(**facts)
    print(f"{printable(heading)}: {count:,} tokens after {found.prompt:,}\n")
    print_table(_HEADINGS, [row for each in found.results for row in _rows(each)], _HEADINGS[2:])
    if found.answer is not None:
        print("", *map(printable, found.answer.splitlines()), sep="\n")


def _count(name: str, given: str, least: int, most: int) -> int:
    if not least <= (count := spelling.parse_size(name, given)) <= most:
        raise InputError(f"{name} must be from {least} to {most:,}, not {count:,}")
    return count


def _rows(found: "Comparison") -> list[list[str]]:
    stock, ours = found.stock, found.ours
    gain = ratio(ours.tokens_a_second / stock.tokens_a_second) if stock and ours else ""
    rows = [[str(found.batch), "stock", *_cells(stock, "")], ["", "lt-tuner", *_cells(ours, gain)]]
    if found.logits_error is not None:
        rows[1].append(
            f"logits within {found.logits_error:.2%} of stock's; "
            f"the same top token {found.same_top_token:.0%} of the time"
        )
    return rows


def _cells(timing: "Timing | None", gain: str) -> list[str]:
    if timing is None:
        return ["out of memory", *[""] * 5]
    return [
        three_digits(timing.tokens_a_second),
        gain,
        duration(timing.first_token_s * 1e6),
        f"{three_digits(timing.peak_bytes / 1e9)} GB",
        f"{timing.bandwidth:.0%}",
        duration(timing.first_call_s * 1e6),
    ]
