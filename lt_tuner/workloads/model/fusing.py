"""The problems that the compiler's backend makes of a model, as its own pass finds them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.formats.table import format_of
from lt_tuner.integrations.inductor.launches import find_launches
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.quantized import LINEARS
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.fusion import (
    MOST_SIBLING_ROWS,
    MOST_SKINNY_TOKENS,
    MOST_TILED_GELU_TOKENS,
    MOST_TOKENS,
    most_fused_tokens,
)
from lt_tuner.problems.problem import FP4
from lt_tuner.problems.rules import FUSED, over_range
from lt_tuner.problems.spelling import parse_dtype
from lt_tuner.workloads.model.layers import Layer
from lt_tuner.workloads.model.trial import decode_graph

# The backend fuses alike at every M between two of these, unless its weights have a limit of their own.
_EDGES = (0, MOST_TOKENS, MOST_SKINNY_TOKENS, MOST_TILED_GELU_TOKENS, MOST_SIBLING_ROWS, 2**63)


def fused_problems(
    model: Any, x_dtype: object, layers: Mapping[Layer, ProblemOptions], tokens: Sequence[range], source: str
) -> Iterator[tuple[Problem, int]]:
    """Yields the fused problems and their counts."""
    if (dtype := parse_dtype(x_dtype or "fp8")) not in ("fp16", "bf16", "fp32"):
        raise InputError(f"the backend fuses only fp16, bf16 and fp32 products, not {dtype}: pass --dtype")
    model.to(TORCH_DTYPES[dtype])
    edges = set(_EDGES)
    for layer, options in layers.items():
        problem = make_problem((1, layer.n, layer.k), options)
        if problem.op not in (*FUSED, *LINEARS):
            raise InputError(f"the backend does not fuse {problem.op}, so --fused cannot go with it")
        if problem.op != "matmul":
            _multiply_as_quantized(model.get_submodule(layer.name), problem)
            edges.add(most_fused_tokens(format_of(problem).spec.fused_op) or 0)
    for low, high in pairwise(sorted(edges)):
        parts = [
            part for rows in tokens if (part := range(max(rows.start, low + 1), min(rows.stop, high + 1)))
        ]
        if parts:
            m = parts[0][-1]
            launches = find_launches(decode_graph(model, m, source))
            for problem, count in Counter(filter(None, (each.problem for each in launches))).items():
                if problem.m == m:
                    yield from ((over_range(problem.at(rows[-1]), rows.start), count) for rows in parts)
                else:
                    yield problem, count


def _multiply_as_quantized(layer: Any, problem: Problem) -> None:
    """Makes a layer call the problem's operator. A `QuantizedLinear` could not have tiled scales."""
    operation = OPERATIONS[problem.op]
    zeros = operation.zeros(problem, torch.device("meta"))
    function, options, (_, *operands) = operation.example(problem, zeros)
    names = [f"operand_{place}" for place in range(len(operands))]
    for name, operand in zip(names, operands, strict=True):
        is_batch = problem.dtype_b == FP4 and operand.dim() == 3
        layer.register_buffer(name, operand[0] if is_batch else operand)
    layer.forward = lambda x: DISPATCHER.trace(function, options, (x, *map(layer.get_buffer, names)), None)
