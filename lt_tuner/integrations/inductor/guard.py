"""Keeps the products that stay with Inductor, forward and backward, from cuBLASLt's split-K bug.

Each of torch's product operators has a twin of the same schema, which asks the dispatcher first.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lt_tuner.adapters import pytorch
from lt_tuner.dispatcher import end_of_k
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.formats.arguments import is_ordinary
from lt_tuner.formats.spec import DTYPE_NAMES
from lt_tuner.integrations.inductor.nodes import aten, value_of
from lt_tuner.ops import ATEN_PRODUCTS, from_aten
from lt_tuner.ops.call import torch_only
from lt_tuner.ops.geometry import has_far_rows
from lt_tuner.problems import Problem

_ANY_K = 513  # suspect in every type, so it stands for a K that is not known yet


def guard_products(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in _TWINS and _is_suspect(node):
            node.target = _TWINS[node.target]


def _is_suspect(node: Node) -> bool:
    """Whether the split-K bug may strike this product at any size that the graph can meet."""
    operator: Any = node.target
    arguments: Any = map_arg(node.args, value_of)
    name = operator.overloadpacket.__name__
    if (request := from_aten(name, *arguments, **map_arg(node.kwargs, value_of))) is None:
        return False
    a, b = request[2][:2]
    dtype = DTYPE_NAMES.get(a.dtype)
    if dtype is None or (name == "_grouped_mm" and dtype == "bf16"):  # for which torch has CUTLASS
        return False
    if is_ordinary((a, b)) and end_of_k.is_exposed(a.device) and has_far_rows(a, b):
        return True
    if dtype == "fp32" and pytorch.fp32_precision() == "tf32":
        dtype = "tf32"
    # Fewer outputs mean more splits, so an unknown M or N counts as 1.
    m, n = (a.shape[-2], b.shape[-1]) if a.dim() == b.dim() > 1 else (1, 1)
    m, n, k = _known(m, 1), _known(n, 1), _known(a.shape[-1], _ANY_K)
    problem = Problem(op="matmul", m=m, n=n, k=k, dtype=dtype, dtype_b=dtype, out_dtype=dtype, layout="nn")
    return end_of_k.is_suspect(problem, a.device)


def _known(size: int | torch.SymInt, otherwise: int) -> int:
    return size if isinstance(size, int) else otherwise


def _run(name: str, *arguments: Any, **keywords: Any) -> torch.Tensor:
    request = from_aten(name, *arguments, **keywords)
    assert request is not None
    function, options, tensors = request
    with torch.no_grad():  # a compiled graph has its own backward pass
        return DISPATCHER.dispatch(torch_only(function), options, tensors, None).contiguous()


def _twin(operator: Any) -> Any:
    own = f"guarded_{operator.__name__.replace('.', '_')}"
    schema = str(pytorch.schema_of(operator))
    _library.define(own + schema[schema.index("(") :], tags=[torch.Tag.flexible_layout])
    run = pytorch.never_compiled(partial(_run, operator.overloadpacket.__name__))
    _library.impl(own, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lt_tuner::{own}", partial(operator), lib=_library)
    return getattr(torch.ops.lt_tuner, own).default


_library = torch.library.Library("lt_tuner", "FRAGMENT")
_TWINS = {
    operator: _twin(operator)
    for name in ATEN_PRODUCTS
    for overload in ("default", "dtype")
    if (operator := getattr(getattr(aten, name, None), overload, None))
}
