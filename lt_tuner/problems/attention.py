"""Decode attention's problems: M new tokens in each of `batch` sequences, N slots in the cache, K a head."""

import re
from functools import cache
from typing import NamedTuple

from lt_tuner.errors import InputError, quoted
from lt_tuner.problems.problem import Problem, problem_of

MOST_NEW_TOKENS = 8
LARGEST_HEAD = 256
HEAD_MULTIPLE, ROPE_MULTIPLE = 8, 16  # so that a head, and each half that RoPE turns, is whole vectors
MOST_SLOTS = 2**27
MOST_HEADS = 2**20  # of all sequences together


class Attention(NamedTuple):
    """What a problem's fusion spells, as in `32/8 norm rope=128 mask`."""

    heads: int
    kv_heads: int
    read_only: bool = False  # the new keys and values are in the cache already
    norm: bool = False
    rope: int = 0  # the values of a head that it turns
    interleaved: bool = False
    paired: bool = False  # cos and sin have one entry for each pair of values
    fp32_tables: bool = False
    mask: bool = False  # of bools
    bias: bool = False  # a mask that is added
    per_head: bool = False
    soft_cap: bool = False
    sinks: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def table_width(self) -> int:
        return self.rope // 2 if self.paired else self.rope

    def __str__(self) -> str:
        words = (
            f"rope={on}" if name == "rope" else name for name, on in zip(_WORDS, self[2:], strict=True) if on
        )
        return " ".join([f"{self.heads}/{self.kv_heads}", *words])


_WORDS = Attention._fields[2:]


@cache
def parse_attention(fusion: str, head_size: int) -> Attention:
    """Parses a fusion. `rope` alone turns the whole head, unless its size is given as 0."""
    found: dict[str, int] = {}
    for word in re.findall(r"[^\s,]+", fusion.lower()):
        if heads := re.fullmatch(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,8})", word):
            new = {"heads": int(heads[1]), "kv_heads": int(heads[2])}
        elif rope := re.fullmatch(r"rope(?:=([1-9][0-9]{0,8}))?", word):
            if not (turned := int(rope[1] or head_size)):
                raise InputError("here rope needs the number of values that it turns, as in rope=128")
            new = {"rope": turned}
        elif word in _WORDS:
            new = {word: True}
        else:
            raise InputError(
                f"attention's fusion has heads such as 32/8 and {', '.join(_WORDS)}, not {quoted(word)}"
            )
        if any(found.setdefault(name, value) != value for name, value in new.items()):
            raise InputError(f"the fusion {quoted(fusion)} gives its heads or its rope twice")
    if "heads" not in found:
        raise InputError("decode_attention needs its query heads and key heads, as in --fusion 32/8,rope")
    return Attention(**found)  # type: ignore[arg-type]


def attention_of(problem: Problem) -> Attention:
    return parse_attention(problem.fusion, problem.k)


def attention_problem(sizes: tuple[int, int, int], batch: int, dtype: str, attention: Attention) -> Problem:
    return problem_of("decode_attention", sizes, dtype, "", batch=batch, fusion=str(attention))


def objection(problem: Problem) -> str | None:
    """Returns why no plan computes the problem, if none does."""
    own = attention_of(problem)
    if own.heads % own.kv_heads:
        return "the query heads must be a multiple of the key heads"
    if problem.m > MOST_NEW_TOKENS or (problem.m > problem.n and not own.read_only):
        return f"it takes up to {MOST_NEW_TOKENS} new tokens, which must fit in the cache"
    if problem.k > LARGEST_HEAD or problem.k % HEAD_MULTIPLE:
        return f"the head size must be a multiple of {HEAD_MULTIPLE}, up to {LARGEST_HEAD}"
    if problem.n > MOST_SLOTS or problem.batch * own.heads > MOST_HEADS:
        return f"the limits are {MOST_SLOTS:,} slots, and {MOST_HEADS:,} heads in the batch"
    if own.rope > problem.k or own.rope % ROPE_MULTIPLE:
        return f"rope must turn a multiple of {ROPE_MULTIPLE} values, and no more than a head has"
    if not own.rope and (own.interleaved or own.paired or own.fp32_tables):
        return "interleaved, paired and fp32_tables need rope"
    if (own.mask and own.bias) or (own.per_head and not (own.mask or own.bias)):
        return "it takes either a mask or a bias, and per_head needs one"
    if own.read_only and (own.norm or own.rope):
        return "with read_only it takes no norm and no rope"
    return None
