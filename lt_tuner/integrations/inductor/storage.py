"""Joined products write to one buffer. This finds the results for which that would show, and copies them."""

from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from lt_tuner.adapters.pytorch import never_compiled
from lt_tuner.adapters.pytorch.dynamo import HigherOrderOperator, equal
from lt_tuner.integrations.inductor.nodes import CONVERT, aten, is_tensor, packet_of, value_of

_Use = Callable[[Node, Node], bool]  # a question about a user and its input

# Inductor drops each of these where it changes nothing, or runs it in place.
_ELIDED = (aten.clone, aten.copy, aten.cat, aten.repeat, aten.constant_pad_nd, CONVERT.overloadpacket)
_ELIDED_WITH_CONSTANTS = (aten.add, aten.sub, aten.mul, aten.div, aten.pow)
_WRITES = ("scatter", "index_put")

# Inductor would drop a `clone` too.
_library = torch.library.Library("lt_tuner", "FRAGMENT")
_library.define("copy(Tensor x) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("copy", never_compiled(lambda x: x.clone()), "CompositeExplicitAutograd")
torch.library.register_fake("lt_tuner::copy", lambda x: x.new_empty(x.shape), lib=_library)
COPY = torch.ops.lt_tuner.copy.default


def to_copy(results: Sequence[Node]) -> list[Node]:
    """The results, among those in one buffer, that need storage of their own."""
    needed = [
        each
        for each in results
        if _reaches(each, _is_kept, _is_view) or _reaches(each, _is_written, _may_alias)
    ]
    # One whose copy Inductor drops has the buffer to itself, as v does in a new dynamic cache.
    kept = [each for each in results if each not in needed and _reaches(each, _is_kept, _may_alias)]
    return needed + kept if len(kept) > 1 else needed


def _reaches(result: Node, is_goal: _Use, passes_on: _Use) -> bool:
    pending, seen = [result], {result}
    for node in pending:
        for user in _users(node):
            if is_goal(user, node):
                return True
            if user not in seen and passes_on(user, node):
                seen.add(user)
                pending.append(user)
    return False


def _is_kept(user: Node, node: Node) -> bool:
    return user.op == "output" or packet_of(user) is aten.set_


def _is_written(user: Node, node: Node) -> bool:
    """Whether a custom operator writes to the node. torch finds such arguments by storage offsets."""
    bases: Any = user.kwargs.get("_all_bases", ())
    return node in bases


def _is_view(user: Node, node: Node) -> bool:
    is_view = getattr(user.target, "is_view", False)
    return is_view or user.target is getitem or packet_of(user) is aten._unsafe_view


def _users(node: Node) -> Iterator[Node]:
    """The node's users, with the second of two conversions in a row, since Inductor merges those."""
    for user in node.users:
        yield user
        if user.target == CONVERT:
            yield from (each for each in _users(user) if each.target == CONVERT)


def _may_alias(user: Node, node: Node) -> bool:
    packet, name = packet_of(user), getattr(user.target, "__name__", "")
    if _is_view(user, node):
        return True
    if isinstance(user.target, HigherOrderOperator):
        return "functional" in name  # which wraps a kernel that writes to its arguments
    if not (is_tensor(user) and is_tensor(node)):
        return False
    before, after = value_of(node), value_of(user)
    if before.dtype != after.dtype or not equal(before.shape, after.shape):
        return False
    if any(word in name for word in _WRITES):
        return True
    strides = zip(before.shape, before.stride(), after.stride(), strict=True)
    if not all(equal(size, 1) or equal(old, new) for size, old, new in strides):
        return False
    others = (each for each in user.all_input_nodes if each is not node)
    return packet in _ELIDED or (packet in _ELIDED_WITH_CONSTANTS and all(map(_is_constant, others)))


def _is_constant(root: Node) -> bool:
    pending, seen = [root], {root}
    for node in pending:
        if node.op == "placeholder" and is_tensor(node):
            return False
        if not isinstance(value_of(node), torch.SymInt):
            pending += (each for each in node.all_input_nodes if each not in seen)
            seen.update(node.all_input_nodes)
    return True
