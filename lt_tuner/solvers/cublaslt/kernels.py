"""Finds out which kernels one algorithm number has. Its capability lists allow far more than exist."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product as combinations

from lt_tuner.cuda import cublaslt_shapes
from lt_tuner.cuda.cublaslt_abi import Algo, Capability
from lt_tuner.solvers.cublaslt.algorithm import Fields
from lt_tuner.solvers.cublaslt.product import Product

AUTOMATIC_CLUSTER = 0
_USUAL_CLUSTERS = ((2, 1), (1, 2), (1, 1), (4, 1), (2, 2))
_ABSURD_CLUSTERS = ((3, 5), (13, 1))


class Kernels:
    def __init__(self, product: Product, number: int, blank: Algo, picks: Sequence[Fields]) -> None:
        self._product, self._number = product, number
        library = product.library
        self.tiles = library.capability_list(blank, Capability.TILE_IDS) or [0]
        self._stages = library.capability_list(blank, Capability.STAGES_IDS) or [0]
        self._options = range(library.capability(blank, Capability.CUSTOM_OPTION_MAX) + 1)
        self._picks = [pick for pick in picks if pick.id == number]
        self._by_tile: dict[int, list[Fields]] = {}

    def of_tile(self, tile: int) -> list[Fields]:
        """One working config for each of the tile's stages and custom options."""
        if tile not in self._by_tile:
            self._by_tile[tile] = list(self._find(tile, self._probing_clusters))
        return self._by_tile[tile]

    @cached_property
    def has_clusters(self) -> bool:
        """Hopper's own kernels need a cluster shape. Older ones refuse them all, or ignore them."""
        if self._picks:
            return any(pick.cluster != AUTOMATIC_CLUSTER for pick in self._picks)
        for tile in self.tiles[:32]:
            for kernel in self._find(tile, [AUTOMATIC_CLUSTER, *_numbers(_USUAL_CLUSTERS[:2])]):
                if kernel.cluster != AUTOMATIC_CLUSTER:
                    return True
                usual, absurd = (
                    [self._product.accepts(kernel._replace(cluster=number)) for number in _numbers(shapes)]
                    for shapes in (_USUAL_CLUSTERS[:2], _ABSURD_CLUSTERS)
                )
                return any(usual) and not all(absurd)
        return False

    @cached_property
    def _probing_clusters(self) -> list[int]:
        return _numbers(_USUAL_CLUSTERS) if self.has_clusters else [AUTOMATIC_CLUSTER]

    def _find(self, tile: int, clusters: Sequence[int]) -> Iterator[Fields]:
        for stages, option in combinations(self._stages, self._options):
            forms = (
                Fields(self._number, tile, custom=option, stages=stages, cluster=each) for each in clusters
            )
            if kernel := next(filter(self._product.accepts, forms), None):
                yield kernel


def _numbers(shapes: Sequence[tuple[int, int]]) -> list[int]:
    numbers = {shape: number for number, shape in cublaslt_shapes.clusters().items()}
    return [numbers[shape] for shape in shapes]
