"""Finds out which kernels one algorithm number has. Its capability lists allow far more than exist."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from itertools import product as combinations

from lt_tuner.cuda import cublaslt_shapes
from lt_tuner.cuda.cublaslt_abi import Algo, Capability
from lt_tuner.solvers.cublaslt.algorithm import Fields
from lt_tuner.solvers.cublaslt.product import Product

AUTOMATIC_CLUSTER = 0
_USUAL_CLUSTERS = ((2, 1), (1, 2), (1, 1), (4, 1))
_ABSURD_CLUSTERS = ((3, 5), (13, 1))
_COMMON_TILES = 35  # the lowest numbers, some of which every tiled algorithm has
_MOST_OPTIONS = 256
# Each takes about 10 microseconds, and the search cannot look at its clock in between.
_MOST_CHECKS_A_TILE = 2048
_MOST_CHECKS_A_SAMPLED_TILE = 256


class Kernels:
    def __init__(self, product: Product, number: int, blank: Algo, picks: Sequence[Fields]) -> None:
        self._product, self._number = product, number
        library = product.library
        self._picks = [pick for pick in picks if pick.id == number]
        self.tiles = sorted(library.capability_list(blank, Capability.TILE_IDS)) or [0]
        self._stages = library.capability_list(blank, Capability.STAGES_IDS) or [0]
        listed = range(min(library.capability(blank, Capability.CUSTOM_OPTION_MAX) + 1, _MOST_OPTIONS))
        self._options = list(dict.fromkeys([*(pick.custom for pick in self._picks), *listed]))
        self._by_tile: dict[int, list[Fields]] = {}

    @cached_property
    def sample(self) -> Fields | None:
        """One working config, or None if the algorithm does not suit the problem."""
        clusters = [AUTOMATIC_CLUSTER, *_numbers(_USUAL_CLUSTERS[:1])]
        found = (
            kernel
            for tile in self.tiles[:_COMMON_TILES]
            for kernel in self._find(tile, clusters, _MOST_CHECKS_A_SAMPLED_TILE)
        )
        return self._picks[0] if self._picks else next(found, None)

    @cached_property
    def has_clusters(self) -> bool:
        """Whether the algorithm heeds a cluster shape, as Hopper's own do. Older ones refuse or ignore it."""
        sample = self.sample
        if sample is None or sample.cluster != AUTOMATIC_CLUSTER:
            return sample is not None
        usual, absurd = (
            [self._product.accepts(sample._replace(cluster=number)) for number in _numbers(shapes)]
            for shapes in (_USUAL_CLUSTERS[:2], _ABSURD_CLUSTERS)
        )
        return any(usual) and not any(absurd)

    def of_tile(self, tile: int) -> list[Fields]:
        """One working config for each of the tile's stages and custom options."""
        if tile not in self._by_tile:
            clusters = _numbers(_USUAL_CLUSTERS) if self.has_clusters else [AUTOMATIC_CLUSTER]
            self._by_tile[tile] = list(self._find(tile, clusters, _MOST_CHECKS_A_TILE))
        return self._by_tile[tile]

    def _find(self, tile: int, clusters: Sequence[int], checks: int) -> Iterator[Fields]:
        for option, stages in islice(combinations(self._options, self._stages), checks // len(clusters)):
            forms = (
                Fields(self._number, tile, custom=option, stages=stages, cluster=each) for each in clusters
            )
            if kernel := next(filter(self._product.accepts, forms), None):
                yield kernel


def _numbers(shapes: Sequence[tuple[int, int]]) -> list[int]:
    numbers = {shape: number for number, shape in cublaslt_shapes.clusters().items()}
    return [numbers[shape] for shape in shapes]
