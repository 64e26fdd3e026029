"""cuBLASLt's configuration space for one problem."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product as combinations
from math import log

from lt_tuner.cuda import cublaslt_shapes
from lt_tuner.cuda.cublaslt_abi import Algo, Capability, Reduction
from lt_tuner.cuda.device import Card
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.base import Configs, Space
from lt_tuner.solvers.cublaslt.algorithm import Fields, to_config
from lt_tuner.solvers.cublaslt.guess import guess_us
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
_VARIANT_DELAY = 0.06


class AlgorithmSpace(Space):
    def __init__(self, problem: Problem, product: Product, card: Card) -> None:
        self._picks = [to_config(algo, Fields.of_algo(product.library, algo)) for algo in product.heuristic()]
        if not self._picks:
            raise UnsupportedError(f"cuBLASLt has no algorithm for {_features(problem)} at this shape")
        self._families = {
            number: _Family(problem, product, card, number, blank)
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
    """The configs of one algorithm number."""

    def __init__(self, problem: Problem, product: Product, card: Card, number: int, blank: Algo) -> None:
        self._problem, self._product, self._card, self._number = problem, product, card, number
        library = product.library
        self._tiles = library.capability_list(blank, Capability.TILE_IDS) or [0]
        self._stages = library.capability_list(blank, Capability.STAGES_IDS) or [0]
        self._options = range(library.capability(blank, Capability.CUSTOM_OPTION_MAX) + 1)
        self._swizzles = range(min(library.capability(blank, Capability.CTA_SWIZZLING_SUPPORT), 1) + 1)
        mask = library.capability(blank, Capability.REDUCTION_SCHEME_MASK)
        self._reductions = [int(scheme) for scheme in _REDUCTIONS if scheme & mask]
        self._splits = [1]
        if self._reductions and library.capability(blank, Capability.SPLITK_SUPPORT):
            self._splits += [split for split in _SPLITS if problem.k >= split * _LEAST_K_PER_SPLIT]
        self._kernels: dict[int, list[Fields]] = {}
        self._offered: set[Fields] = set()

    def offer(self, candidates: Iterable[Fields]) -> Configs:
        for fields in candidates:
            if fields not in self._offered:
                self._offered.add(fields)
                algo = self._checked(fields)
                yield None if algo is None else to_config(algo, fields)

    def walk(self) -> Configs:
        """Every config: tiles and split counts in the model's order, and each one's variants in rounds."""
        queue = [
            (guess, guess, tile, split, 0)
            for tile, split in combinations(self._tiles, self._splits)
            for guess in [guess_us(self._problem, self._card.sm_count, _tile_shape(tile), split)]
        ]
        heapq.heapify(queue)
        while queue:
            _, guess, tile, split, turn = heapq.heappop(queue)
            kernels = self._kernels_of(tile)
            variants = self._variants(tile, split) if kernels else []
            if turn < len(variants):
                reduction, swizzle, cluster = variants[turn]
                changes = {"split_k": split, "reduction": reduction, "swizzle": swizzle, "cluster": cluster}
                yield from self.offer(kernel._replace(**changes) for kernel in kernels)
                heapq.heappush(
                    queue, (guess * (1 + _VARIANT_DELAY * (turn + 1)), guess, tile, split, turn + 1)
                )
            yield None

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

        for tile in sorted(self._tiles, key=distance)[: _NEAR_TILES + 1]:
            yield from self._other_kernels(fields, tile)

    def _other_kernels(self, fields: Fields, tile: int) -> Iterator[Fields]:
        kernels = sorted(self._kernels_of(tile), key=lambda kernel: abs(kernel.custom - fields.custom))
        for kernel in kernels[:_NEAR_OPTIONS]:
            yield fields._replace(tile=tile, stages=kernel.stages, custom=kernel.custom)

    def _kernels_of(self, tile: int) -> list[Fields]:
        """The stages and custom options that exist for a tile."""
        if tile not in self._kernels:
            every = (
                Fields(self._number, tile, stages=stages, custom=option)
                for stages, option in combinations(self._stages, self._options)
            )
            self._kernels[tile] = [fields for fields in every if self._checked(fields) is not None]
        return self._kernels[tile]

    def _variants(self, tile: int, split: int) -> list[tuple[int, int, int]]:
        return list(combinations(self._reductions_for(split), self._swizzles, self._clusters_for(tile)))

    def _reductions_for(self, split: int) -> list[int]:
        return self._reductions if split > 1 else [0]

    def _clusters_for(self, tile: int) -> list[int]:
        """Cluster shapes that fit the grid of tiles: those that divide it first, then the small ones."""
        if not self._takes_clusters:
            return [0]
        rows, columns = _tile_shape(tile)
        down, across = ceil_div(self._problem.n, rows), ceil_div(self._problem.m, columns)
        shapes = cublaslt_shapes.clusters()

        def awkwardness(number: int) -> float:
            x, y = shapes[number]
            padded = ceil_div(down, x) * x * ceil_div(across, y) * y / (down * across)
            return padded + 0.03 * abs(log(x * y / 2, 2))

        fitting = [number for number, (x, y) in shapes.items() if x <= max(down, 2) and y <= across]
        return [*sorted(fitting, key=awkwardness), 0]

    @cached_property
    def _takes_clusters(self) -> bool:
        kernel = next((kernels[0] for kernels in self._kernels.values() if kernels), None)
        pairs = [number for number, (x, y) in cublaslt_shapes.clusters().items() if x * y == 2]
        return (
            self._card.capability >= (9, 0)
            and kernel is not None
            and any(self._checked(kernel._replace(cluster=cluster)) is not None for cluster in pairs)
        )

    def _checked(self, fields: Fields) -> Algo | None:
        algo = self._product.algorithm(fields)
        return algo if algo is not None and self._product.workspace_bytes(algo) is not None else None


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
