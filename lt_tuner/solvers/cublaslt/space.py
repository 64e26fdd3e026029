"""cuBLASLt's configuration space for one problem."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from itertools import product as combinations
from math import log

from lt_tuner.cuda import cublaslt_shapes
from lt_tuner.cuda.cublaslt_abi import Algo, Capability, Reduction
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import Problem, ceil_div, round_up
from lt_tuner.solvers.base import Configs, Space
from lt_tuner.solvers.cublaslt.algorithm import Fields, to_config
from lt_tuner.solvers.cublaslt.guess import guess_us
from lt_tuner.solvers.cublaslt.kernels import AUTOMATIC_CLUSTER, Kernels
from lt_tuner.solvers.cublaslt.product import Product
from lt_tuner.store.record import Config

# No capability lists split counts, and the best one is often no power of two.
_SPLITS = (*range(2, 17), 18, 20, 22, 24, 26, 28, 32, 33, 40, 44, 48, 56, 64, 66, 96, 128, 132, 192, 256)
_LEAST_K_PER_SPLIT = 64
_REDUCTIONS = (Reduction.COMPUTE_TYPE, Reduction.INPLACE, Reduction.OUTPUT_TYPE)
_UNKNOWN_TILE = (64, 64)
_NEAR_TILES = 10
_NEAR_SPLITS = 4
_NEAR_OPTIONS = 8
# A tile's later variants wait until tiles that look this much slower have had their first.
_VARIANT_DELAY = 0.04


class AlgorithmSpace(Space):
    def __init__(self, product: Product) -> None:
        problem, found = product.problem, product.heuristic()
        if not found:
            raise UnsupportedError(f"cuBLASLt has no algorithm for {_features(problem)} at this shape")
        picks = [fields for _, fields in found]
        self._picks = [to_config(*each) for each in found]
        self._families = {
            number: _Family(product, blank, Kernels(product, number, blank, picks))
            for number in product.algorithm_ids()
            if (blank := product.algorithm(Fields(number))) is not None
        }

    def first_picks(self) -> list[Config]:
        return self._picks

    def families(self) -> list[Configs]:
        picked = [config["id"] for config in self._picks]
        order = sorted(self._families, key=lambda number: (number not in picked, -number))
        return [self._families[number].walk() for number in order]

    def neighbours(self, config: Config) -> Configs:
        fields = Fields.of_config(config)
        family = self._families.get(fields.id)
        return iter(()) if family is None else family.offer(family.near(fields))


class _Family:
    """The configs that share one cuBLASLt algorithm ID."""

    def __init__(self, product: Product, blank: Algo, kernels: Kernels) -> None:
        self._problem, self._product, self._kernels = product.problem, product, kernels
        library = product.library
        self._swizzles = range(min(library.capability(blank, Capability.CTA_SWIZZLING_SUPPORT), 1) + 1)
        mask = library.capability(blank, Capability.REDUCTION_SCHEME_MASK)
        self._reductions = [int(scheme) for scheme in _REDUCTIONS if scheme & mask]
        self._splits = [1]
        if self._reductions and library.capability(blank, Capability.SPLITK_SUPPORT):
            self._splits += [split for split in _SPLITS if self._problem.k >= split * _LEAST_K_PER_SPLIT]
        self._offered: set[Fields] = set()
        self._clusters: dict[int, list[int]] = {}

    def offer(self, candidates: Iterable[Fields]) -> Configs:
        """Yields the candidates that are new, and that the library accepts."""
        for fields in candidates:
            if fields not in self._offered:
                self._offered.add(fields)
                if (algo := self._product.checked(fields)) is not None:
                    yield to_config(algo, fields)
        yield None

    def walk(self) -> Configs:
        """Every config: tiles and split counts in the model's order, and each one's variants in turns."""
        if self._kernels.sample is None:
            return
        queue = [
            (guess, guess, tile, split, 0)
            for tile, split in combinations(self._kernels.tiles, self._splits)
            for guess in [guess_us(self._problem, self._product.card.sm_count, _tile_shape(tile), split)]
        ]
        heapq.heapify(queue)
        while queue:
            _, guess, tile, split, turn = heapq.heappop(queue)
            yield from self.offer(self._turn(tile, split, turn))
            if self._kernels.of_tile(tile) and turn + 1 < len(self._variants(tile, split)):
                delayed = guess * (1 + _VARIANT_DELAY * (turn + 1))
                heapq.heappush(queue, (delayed, guess, tile, split, turn + 1))

    def near(self, fields: Fields) -> Iterator[Fields]:
        yield from self._other_kernels(fields, fields.tile)
        yield from (fields._replace(cluster=cluster) for cluster in self._clusters_for(fields.tile))
        yield from (fields._replace(swizzle=swizzle) for swizzle in self._swizzles)
        splits = sorted(self._splits, key=lambda split: abs(log(split / max(fields.split_k, 1))))
        for split in splits[: _NEAR_SPLITS + 1]:
            for reduction in self._reductions_for(split):
                yield fields._replace(split_k=split, reduction=reduction)
        rows, columns = _tile_shape(fields.tile)

        def distance(tile: int) -> float:
            other_rows, other_columns = _tile_shape(tile)
            return abs(log(other_rows / rows)) + abs(log(other_columns / columns))

        existing = filter(self._kernels.of_tile, sorted(self._kernels.tiles, key=distance)[: 4 * _NEAR_TILES])
        for tile in islice(existing, _NEAR_TILES + 1):
            yield from self._other_kernels(fields, tile)

    def _turn(self, tile: int, split: int, turn: int) -> Iterator[Fields]:
        for kernel in self._kernels.of_tile(tile):
            reduction, swizzle, cluster = self._variants(tile, split)[turn]
            yield kernel._replace(split_k=split, reduction=reduction, swizzle=swizzle, cluster=cluster)

    def _other_kernels(self, fields: Fields, tile: int) -> Iterator[Fields]:
        kernels = sorted(self._kernels.of_tile(tile), key=lambda kernel: abs(kernel.custom - fields.custom))
        for kernel in kernels[:_NEAR_OPTIONS]:
            yield fields._replace(tile=tile, stages=kernel.stages, custom=kernel.custom)

    def _variants(self, tile: int, split: int) -> list[tuple[int, int, int]]:
        return list(combinations(self._reductions_for(split), self._swizzles, self._clusters_for(tile)))

    def _reductions_for(self, split: int) -> list[int]:
        return self._reductions if split > 1 else [0]

    def _clusters_for(self, tile: int) -> list[int]:
        """Cluster shapes that the tile takes: first those that divide its grid, and the small among those."""
        if not self._kernels.has_clusters:
            return [AUTOMATIC_CLUSTER]
        if tile not in self._clusters:
            rows, columns = _tile_shape(tile)
            down, across = ceil_div(self._problem.n, rows), ceil_div(self._problem.m, columns)
            shapes, kernels = cublaslt_shapes.clusters(), self._kernels.of_tile(tile)

            def awkwardness(number: int) -> float:
                x, y = shapes[number]
                waste = round_up(down, x) * round_up(across, y) / (down * across)
                return waste + 0.03 * abs(log(x * y / 2, 2))

            taken = [
                number
                for number, (x, y) in shapes.items()
                if x <= max(down, 2) and y <= across
                if any(self._product.accepts(kernel._replace(cluster=number)) for kernel in kernels[:2])
            ]
            ordered = [*sorted(taken, key=awkwardness), *(kernel.cluster for kernel in kernels)]
            self._clusters[tile] = list(dict.fromkeys(ordered))
        return self._clusters[tile]


def _tile_shape(tile: int) -> tuple[int, int]:
    return cublaslt_shapes.tiles().get(tile, _UNKNOWN_TILE)


def _features(problem: Problem) -> str:
    words = [f"{problem.dtype} to {problem.out_dtype}", f"layout {problem.layout}"]
    if problem.scale_mode != "none":
        words.append(f"scale mode {problem.scale_mode}")
    if problem.fast_accum:
        words.append("fast_accum")
    if problem.epilogue != "none":
        words.append(f"epilogue {problem.epilogue}")
    return ", ".join(words)
