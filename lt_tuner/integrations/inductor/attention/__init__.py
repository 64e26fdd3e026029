"""Gives a decode step's attention to the dispatcher, with as much of what leads up to it as matches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from lt_tuner.adapters.pytorch import inductor
from lt_tuner.adapters.pytorch.dynamo import equal, traced_value
from lt_tuner.errors import InputError
from lt_tuner.integrations.inductor.attention import sdpa
from lt_tuner.integrations.inductor.attention.cache import Update, unrepeated, update_at
from lt_tuner.integrations.inductor.attention.core import Core, core_at, right_operand
from lt_tuner.integrations.inductor.attention.rope import Rotation, rotation_at
from lt_tuner.integrations.inductor.formulas import Norm, norm_at
from lt_tuner.integrations.inductor.nodes import aten, same_as, source_of, stand_in, value_of
from lt_tuner.ops.attention.call import RoPE, request
from lt_tuner.ops.call import Request
from lt_tuner.ops.fused.call import RMSNorm
from lt_tuner.problems import Problem
from lt_tuner.problems.attention import MOST_NEW_TOKENS


class _Heads(NamedTuple):
    """A node of (batch, heads, tokens, size) or, if `by_token`, of (batch, tokens, heads, size)."""

    node: Node
    by_token: bool = False

    def back_to(self, node: Node) -> "_Heads":
        """Moves to a node of the same shape, and on through any transpositions."""
        node = same_as(node)
        if node.target == aten.permute.default and list(value_of(node.args[1])) == [0, 2, 1, 3]:
            return _Heads(node, not self.by_token).back_to(source_of(node))
        return _Heads(node, self.by_token)


class _Launch(NamedTuple):
    core: Core
    q: _Heads
    updates: tuple[Update, Update] | None = None
    k: _Heads | None = None
    rope: Rotation | None = None
    norms: tuple[Norm, Norm] | None = None

    def request(self, tensor: Callable[[Node], torch.Tensor]) -> Request:
        def by_token(heads: _Heads) -> torch.Tensor:
            return tensor(heads.node) if heads.by_token else tensor(heads.node).transpose(1, 2)

        core, given = self.core, {"q": by_token(self.q)}
        if self.updates and self.k:
            keys, values = self.updates
            given.update(keys=tensor(keys.cache), values=tensor(values.cache), k=by_token(self.k))
            given.update(v=by_token(_Heads(values.new)), position=tensor(keys.position).view(()))
        else:
            given.update(keys=tensor(unrepeated(core.keys)), values=tensor(unrepeated(core.values)))
        if core.mask:
            given["mask"] = tensor(core.mask)
        if core.sinks:
            given["sinks"] = tensor(core.sinks)[0, :, 0, 0]
        rope = self.rope and RoPE(*self.rope.tables(tensor, given["q"].shape[1]), *self.rope.kind)
        norms = self.norms and [RMSNorm(tensor(each.weight), each.eps, each.offset) for each in self.norms]
        return request(given, rope, norms, core.scale, 0, core.soft_cap)


def fuse_attention(graph: Graph) -> list[Problem]:
    """Rewrites the graph, and returns the problems that it now gives to the dispatcher."""
    problems = []
    for node in list(graph.nodes):
        for launch in _launches(core) if (core := core_at(node)) else ():
            if found := _described(launch):
                problems.append(found[0])
                _replace(graph, launch, found[1])
                break
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        _fold_heads(graph, node)
    graph.eliminate_dead_code()
    return problems


def _launches(core: Core) -> Iterator[_Launch]:
    """Yields the ways to run the attention, those that do the most first."""
    q, keys = _Heads(core.q).back_to(core.q), unrepeated(core.keys)
    of_keys, of_values = update_at(keys), update_at(unrepeated(core.values))
    # With no mask, torch also attends to the slots after the new ones.
    if (
        core.mask
        and of_keys
        and of_values
        and of_keys.position is of_values.position
        and of_keys.cache is not of_values.cache
    ):
        plain = _Launch(core, q, (of_keys, of_values), k := _Heads(of_keys.new).back_to(of_keys.new))
        of_q, of_k = rotation_at(*q), rotation_at(*k)
        if of_q and of_k and of_q[1:] == of_k[1:]:
            yield from _with_norms(plain._replace(q=q.back_to(of_q.x), k=k.back_to(of_k.x), rope=of_q))
        yield from _with_norms(plain)
    # A cache that grows would need a new plan for every token.
    if keys is not same_as(core.keys) and isinstance(value_of(keys).shape[2], int):
        yield _Launch(core, q)


def _with_norms(launch: _Launch) -> Iterator[_Launch]:
    if launch.k and (of_q := norm_at(launch.q.node)) and (of_k := norm_at(launch.k.node)):
        yield launch._replace(q=launch.q.back_to(of_q.x), k=launch.k.back_to(of_k.x), norms=(of_q, of_k))
    yield launch


def _described(launch: _Launch) -> tuple[Problem, list[Node]] | None:
    """Returns the launch's problem and its inputs, if the kernel can read those in place."""
    inputs: dict[Node, None] = {}

    def tensor(node: Node) -> torch.Tensor:
        if (found := stand_in(node)) is None or value_of(node).device != value_of(launch.core.q).device:
            raise InputError("its size depends on data, or it is on another device")
        inputs[node] = None
        return found

    with suppress(InputError):
        function, options, tensors = launch.request(tensor)
        call = function.describe(tensors, *options)
        if call.problem and call.ready and not call.untunable:
            return call.problem, list(inputs)
    return None


def _replace(graph: Graph, launch: _Launch, inputs: Sequence[Node]) -> None:
    def attend(*given: torch.Tensor) -> list[torch.Tensor]:
        function, options, tensors = launch.request(dict(zip(inputs, given, strict=True)).__getitem__)
        operator, written = getattr(torch.ops.lt_tuner, function.name).default, function.written
        if not written:
            return [operator(tensors, *options).transpose(1, 2)]
        result, caches = inductor.functionalized(operator, tensors[:written], tensors[written:], *options)
        return [result.transpose(1, 2), *caches]

    old = launch.core.result
    result, *caches = _inline(graph, old, attend, inputs)
    # Whatever reads the updated cache before this keeps the update that it had.
    for update, new in zip(launch.updates or (), caches, strict=True):
        update.result.replace_all_uses_with(new, lambda user: user > old)
    old.replace_all_uses_with(result)


def _fold_heads(graph: Graph, node: Node) -> None:
    """Leaves attention to torch, with a group's query heads as rows, which need no repeat of the cache."""
    arguments: Any = node.args
    if node.target == sdpa.MARKED:
        q, keys, values, mask, *options = arguments
        both = unrepeated(keys), unrepeated(values)
        if not equal(*(value_of(each).shape[:2] for each in both)):
            both = keys, values
        folds = both[0] is not same_as(keys)
        compute = partial(sdpa.folded if folds else sdpa.in_torch, options=options)
        inputs = [q, *both, *[mask] * bool(mask)]
    elif node.target == aten.bmm.default and (operand := right_operand(node)):
        (repeated, is_transposed), rows = operand, value_of(node).shape[1]
        if unrepeated(repeated) is repeated or not (isinstance(rows, int) and rows <= MOST_NEW_TOKENS):
            return
        compute, inputs = partial(_folded_bmm, is_transposed), [arguments[0], unrepeated(repeated)]
    else:
        return
    node.replace_all_uses_with(*_inline(graph, node, lambda *given: [compute(*given)], inputs))
    graph.erase_node(node)


def _folded_bmm(is_transposed: bool, a: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    b = cache.flatten(0, 1).mT if is_transposed else cache.flatten(0, 1)
    return torch.bmm(a.reshape(b.shape[0], -1, a.shape[2]), b).view(*a.shape[:2], b.shape[2])


def _inline(graph: Graph, old: Node, function: Callable[..., Any], inputs: Sequence[Node]) -> Any:
    """Traces the function into the graph, and returns its results. The first is laid out as `old` is."""
    strides = [traced_value(each) or 0 for each in value_of(old).stride()]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])

    def laid_out(*given: torch.Tensor) -> list[torch.Tensor]:
        first, *others = function(*given)
        return [first.permute(order).contiguous().permute(*map(order.index, range(len(order)))), *others]

    traced = inductor.traced(laid_out, map_arg(inputs, value_of))
    with graph.inserting_before(old):
        return graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True)))
