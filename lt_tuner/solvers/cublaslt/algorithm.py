"""A cuBLASLt algorithm as a config: its 64 bytes for replay, and its public fields for people."""

import re
from collections.abc import Iterable
from ctypes import sizeof
from typing import NamedTuple

from lt_tuner.cuda import cublaslt_shapes
from lt_tuner.cuda.cublaslt import CublasLt
from lt_tuner.cuda.cublaslt_abi import Algo, AlgoAttribute, Attribute, Reduction
from lt_tuner.errors import CacheError
from lt_tuner.store.record import Config


class Fields(NamedTuple):
    """An algorithm's fields, with the order and defaults of `cublasLtMatmulAlgoConfigAttributes_t`."""

    id: int
    tile: int = 0
    split_k: int = 1
    reduction: int = 0
    swizzle: int = 0
    custom: int = 0
    stages: int = 0
    inner_shape: int = 0
    cluster: int = 0

    @classmethod
    def of_algo(cls, library: CublasLt, algo: Algo) -> "Fields":
        return cls(*(library.algo_field(algo, attribute) for attribute in ATTRIBUTES))

    @classmethod
    def of_config(cls, config: Config) -> "Fields":
        values = [value for name in cls._fields if type(value := config.get(name)) is int]
        if len(values) != len(cls._fields):
            raise CacheError(f"a cuBLASLt config needs the whole numbers {', '.join(cls._fields)}")
        return cls(*values)

    def __str__(self) -> str:
        words = [f"algo {self.id}"]
        if tile := cublaslt_shapes.tiles().get(self.tile):
            words.append(f"tile {tile[0]}x{tile[1]}")
        if cluster := cublaslt_shapes.clusters().get(self.cluster):
            words.append(f"cluster {cluster[0]}x{cluster[1]}")
        if self.split_k > 1:
            words.append(f"split-K {self.split_k}")
        return ", ".join(words)


ATTRIBUTES = sorted(each for each in vars(AlgoAttribute).values() if isinstance(each, Attribute))


def to_config(algo: Algo, fields: Fields) -> Config:
    return {"bytes": bytes(algo).hex(), **fields._asdict()}


def first_safe(picks: Iterable[tuple[Algo, Fields]], k: int) -> Config | None:
    """The first pick that is safe without the gates: it can neither drop the end of K nor sum in 16 bits."""
    for algo, fields in picks:
        if fields.split_k <= 1 or (k % fields.split_k == 0 and fields.reduction == Reduction.COMPUTE_TYPE):
            return to_config(algo, fields)
    return None


def from_config(library: CublasLt, config: Config) -> tuple[Algo, Fields]:
    fields, text = Fields.of_config(config), config.get("bytes")
    if not isinstance(text, str) or not re.fullmatch(f"[0-9a-f]{{{2 * sizeof(Algo)}}}", text):
        raise CacheError(f"a cuBLASLt config needs its {sizeof(Algo)} bytes in hexadecimal")
    algo = Algo.from_buffer_copy(bytes.fromhex(text))
    if Fields.of_algo(library, algo) != fields:
        raise CacheError("the algorithm's bytes disagree with its fields")
    return algo, fields
