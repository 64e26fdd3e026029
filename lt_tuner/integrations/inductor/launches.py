"""Finds a graph's products, and which of their neighbours can share a launch with them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from lt_tuner.adapters.pytorch.dynamo import equal, statically_known_true
from lt_tuner.errors import InputError
from lt_tuner.integrations.inductor.formulas import MOST_NODES, Norm, activation_at, is_arithmetic, norm_at
from lt_tuner.integrations.inductor.lora import READS_FOR_ADAPTER, take_adapters
from lt_tuner.integrations.inductor.nodes import (
    CONVERT,
    SPLITS,
    aten,
    columns_of,
    is_tensor,
    keeps_rows,
    origin_of,
    packet_of,
    readers_of,
    source_of,
    stand_in,
    value_of,
)
from lt_tuner.integrations.inductor.singles import Single, is_ours, may_fuse, single_at
from lt_tuner.ops.call import Call, Request
from lt_tuner.ops.fused.call import RMSNorm, request
from lt_tuner.ops.matmul.call import ACTIVATED, AFFINE, LINEAR
from lt_tuner.problems import Problem
from lt_tuner.problems.alignment import unaligned_sizes
from lt_tuner.problems.fusion import (
    MOST_MATRICES,
    MOST_SIBLING_ROWS,
    MOST_TILED_GELU_TOKENS,
    MOST_TOKENS,
    WIDTH_MULTIPLE,
    gains_on_many_rows,
)
from lt_tuner.problems.problem import GELUS, is_full_fp32


@dataclass(frozen=True)
class Launch:
    """One call, which takes the place of the nodes in `results`."""

    singles: Sequence[Single]
    results: Sequence[Node]
    norm: Norm | None = None
    glu: str | None = None
    residual: Node | None = None
    activation: str | None = None  # of a product that is otherwise alone

    @property
    def is_fused(self) -> bool:
        return bool(self.norm or self.residual or len(self.singles) > 1 or self.singles[0].addend)

    def request(self, maker: Any) -> Request:
        """The request, on the tensors that the maker's methods make from nodes."""
        if not self.is_fused:
            _, function, options, tensors, *_ = self.singles[0]
            if self.activation:
                function, options = ACTIVATED, (function is LINEAR, self.activation)
            return function, options, [maker.whole(each) for each in tensors]
        x = maker.matrix(self.norm.x if self.norm else self.singles[0].tensors[0])
        singles, addends = [], []
        for single in self.singles:
            _, function, options, tensors, rows, addend = single
            cuts = zip(tensors[1:], single.cuts() or [None] * len(tensors), strict=False)
            weights = (maker.rows(each, cut) if cut else maker.whole(each) for each, cut in cuts)
            singles.append((function, options, [x, *weights]))
            addends.append(addend and (maker.columns(addend, rows) if rows else maker.whole(addend)))
        norm = self.norm and RMSNorm(maker.whole(self.norm.weight), self.norm.eps, self.norm.offset)
        return request(singles, norm, self.glu, self.residual and maker.matrix(self.residual), addends)

    @property
    def problem(self) -> Problem | None:
        call = _described(self)
        return call.problem if call else None


class _StandIns:
    """Makes meta tensors for nodes, and raises InputError for one that no plan could read in place."""

    def whole(self, node: Node) -> torch.Tensor:
        if (tensor := stand_in(node)) is None:
            raise InputError("its size depends on data")
        return tensor

    def matrix(self, node: Node) -> torch.Tensor:
        if not (tensor := self.whole(node)).is_contiguous() or not tensor.numel():
            raise InputError("it is not a dense matrix")
        return tensor.view(-1, tensor.shape[-1])

    def rows(self, node: Node, rows: range) -> torch.Tensor:
        return self.whole(node)[rows.start : rows.stop]

    def columns(self, node: Node, columns: range) -> torch.Tensor:
        return self.whole(node)[:, columns.start : columns.stop].contiguous()


def _described(launch: Launch) -> Call | None:
    """The launch's call at the sizes that were traced. A launch is right at any others too."""
    with suppress(InputError):
        function, options, tensors = launch.request(_StandIns())
        return function.describe(tensors, *options)
    return None


def _is_dense(node: Node) -> bool:
    """Whether the node is contiguous, as a launch's result is, so that its views still hold."""
    tensor = stand_in(node)
    return tensor is not None and tensor.is_contiguous()


def _is_one_plan(launch: Launch) -> bool:
    call = _described(launch)
    return bool(call and call.problem and call.ready)


def find_launches(graph: Graph, only_ours: bool = False) -> list[Launch]:
    """The launches that cover every product that the dispatcher is to run, in the graph's order.

    They must then be written into the graph, from which any LoRA adapters have been taken.
    With `only_ours`, torch's own products stay as they are.
    """

    def found() -> Iterator[Single]:
        return filter(None, (single_at(each) for each in graph.nodes if is_ours(each) or not only_ours))

    addends = take_adapters(graph, filter(may_fuse, found()))
    order = {node: at for at, node in enumerate(graph.nodes)}
    singles = [each.with_addend(addends.get(each.node)) for each in found()]
    fusable = {each.node: each for each in singles if may_fuse(each)}
    launches = list(_glus(graph, fusable))
    taken = {single.node for launch in launches for single in launch.singles}
    # Results that share a buffer have an offset, which `as_strided` would ignore.
    most = 1 if any("as_strided" in str(node.target) for node in order) else MOST_MATRICES
    launches += _siblings([each for each in fusable.values() if each.node not in taken], most, order)
    launches = _with_norms(launches)
    others = [each for each in singles if each.node not in fusable]
    few, gaining = ({each.node for each in others if test(each)} for test in (_has_few_rows, _always_gains))
    joinable = few | gaining
    launches += _siblings([each for each in others if each.node in joinable], most, order)
    launches += (Launch([each], [each.node]) for each in others if each.node not in joinable)
    # Inductor joins a residual to the next norm, so with more rows all that we can save is a pass over it.
    launches = [_with_gelu(each) or each for each in _with_residuals(launches, {*fusable, *gaining - few})]
    return sorted(filter(_is_worth_dispatching, launches), key=lambda each: order[each.results[0]])


def _has_few_rows(single: Single) -> bool:
    """Whether siblings of any width gain by one launch. Adds no guard, which would cost a third graph."""
    rows = prod(value_of(single.tensors[0]).shape[:-1])
    return single.is_plain and statically_known_true(rows <= MOST_SIBLING_ROWS)


def _always_gains(single: Single) -> bool:
    problem = Launch([single], [single.node]).problem if single.is_plain else None
    return problem is not None and gains_on_many_rows(problem)


def _with_gelu(launch: Launch) -> Launch | None:
    """Fuses the GELU that alone reads a lone product, where a kernel with that epilogue is the faster."""
    single = launch.singles[0]
    if launch.is_fused or not (single.is_plain or single.function is AFFINE):
        return None
    reached = [single.node]
    for root in reached:
        if root.target == CONVERT or packet_of(root) is aten.mul:
            name, inside = activation_at(root, single.node) or (None, set())
            if name in GELUS and _only_reaches(root, single.node, inside) and _is_dense(root):
                call = _described(fused := replace(launch, results=[root], activation=name))
                return fused if call and call.problem and call.ready and _has_epilogue(call.problem) else None
        if len(reached) < MOST_NODES:
            reached += (user for user in root.users if is_arithmetic(user) and user not in reached)
    return None


def _has_epilogue(problem: Problem) -> bool:
    """False for the exact GELU where cuBLASLt, which lacks it, has the faster GEMM."""
    if is_full_fp32(problem.dtype) or problem.m <= MOST_TILED_GELU_TOKENS:
        return True
    return problem.activation == "gelu_tanh" and problem.dtype != "tf32"


def _is_worth_dispatching(launch: Launch) -> bool:
    """False for a large unaligned GEMM, which Inductor pads. That beats torch until a search does better."""
    if launch.is_fused or is_ours(launch.singles[0].node):
        return True
    call = _described(launch)
    if not call or not call.problem or call.untunable:
        return False
    return call.problem.m <= MOST_TOKENS or not unaligned_sizes(call.problem)


def _glus(graph: Graph, singles: dict[Node, Single]) -> Iterator[Launch]:
    branches = dict(singles)  # the nodes that a GLU may start from
    sources: dict[Node, frozenset[Node]] = {}  # for arithmetic on nothing but those, which of them
    for node in graph.nodes:
        inputs = set(filter(is_tensor, node.all_input_nodes))
        if part := _part_of_merged(node, singles):
            branches[node] = part
        if node in branches:
            sources[node] = frozenset([node])
        elif is_arithmetic(node) and inputs <= sources.keys():
            found = frozenset().union(*(sources[each] for each in inputs))
            if len(found) == 2 and (launch := _glu(node, found, branches)):
                yield launch
            elif 1 <= len(found) <= 2:
                sources[node] = found


def _part_of_merged(node: Node, singles: dict[Node, Single]) -> Single | None:
    """The product on some rows of a merged weight, if the node is those columns of its result."""
    if keeps_rows(node) or not (cut := columns_of(node)):
        return None
    whole, rows = singles.get(origin_of(cut[0])), cut[1]
    if not (whole and rows and rows.start % WIDTH_MULTIPLE == 0):
        return None
    return part if (part := whole._replace(rows=rows)).cuts() else None


def _glu(root: Node, two: frozenset[Node], branches: dict[Node, Single]) -> Launch | None:
    for first, second in permutations(two):
        pair = branches[first], branches[second]
        if pair[0].input == pair[1].input and (found := activation_at(root, first, second)):
            glu, inside = found
            launch = Launch(pair, [root], glu=glu)
            is_only_reader = all(_only_reaches(root, each.node, inside) for each in pair)
            if is_only_reader and _is_dense(root) and _is_one_plan(launch):
                return launch
    return None


def _only_reaches(root: Node, node: Node, inside: set[Node]) -> bool:
    """Whether only `root` needs the node's value. Views and splits may lie in between."""
    return node is root or all(
        (user in inside or keeps_rows(user) or user.target in SPLITS) and _only_reaches(root, user, inside)
        for user in node.users
    )


def _siblings(singles: Sequence[Single], most: int, order: dict[Node, int]) -> list[Launch]:
    """Joins up to `most` products of the same input, such as QKV, into each launch."""
    by_input = defaultdict[object, list[Launch]](list)
    for single in singles:
        launches = by_input[single.input]
        for at, launch in enumerate(launches):
            wider = Launch([*launch.singles, single], [*launch.results, single.node])
            # A launch takes the place of its first product, so the others' weights must exist by then.
            sources = (source_of(each) if each.target == CONVERT else each for each in single.tensors[1:])
            exist = all(order[each] < order[launch.results[0]] for each in sources)
            if len(wider.singles) <= most and exist and _is_one_plan(wider):
                launches[at] = wider
                break
        else:
            launches.append(Launch([single], [single.node]))
    return [launch for launches in by_input.values() for launch in launches]


def _with_norms(launches: Sequence[Launch]) -> list[Launch]:
    """Fuses each norm into the launches that read it, unless anything else reads it too."""
    by_input = defaultdict[Node, list[Launch]](list)
    for launch in launches:
        by_input[origin_of(launch.singles[0].tensors[0])].append(launch)
    found = []
    for x, readers in by_input.items():
        products = {single.node for launch in readers for single in launch.singles}
        others = (each for each in readers_of(x) if READS_FOR_ADAPTER not in each.meta)
        norm = norm_at(x) if products.issuperset(others) else None
        fused = [replace(launch, norm=norm) for launch in readers]
        found += fused if norm and all(map(_is_one_plan, fused)) else readers
    return found


def _with_residuals(launches: Sequence[Launch], products: set[Node]) -> list[Launch]:
    """Fuses the residual of each launch that starts with one of the `products`."""
    found, taken = [], set()
    for launch in launches:
        readers = list(readers_of(launch.results[0])) if launch.singles[0].node in products else []
        if len(launch.results) == len(readers) == 1 and (total := readers[0]) not in taken:
            fused = replace(launch, results=[total], residual=_added_to(launch.results[0], total))
            if fused.residual and _is_one_plan(fused):
                taken.add(total)
                launch = fused
        found.append(launch)
    return found


def _added_to(result: Node, total: Node) -> Node | None:
    """The other term, if `total` is a plain sum of two of one shape and type."""
    terms: Sequence[Any] = total.args
    if total.target != aten.add.Tensor or total.kwargs or not all(map(is_tensor, terms)):
        return None
    wanted, values = value_of(total), map(value_of, terms)
    alike = all(each.dtype == wanted.dtype and equal(each.shape, wanted.shape) for each in values)
    others: list[Node] = [each for each in terms if origin_of(each) is not result]
    return others[0] if alike and len(others) == 1 and _is_dense(total) else None
