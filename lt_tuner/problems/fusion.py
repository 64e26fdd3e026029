"""What a fused product does besides multiplying, and how a problem spells that."""

import re
from typing import NamedTuple

from lt_tuner.errors import InputError
from lt_tuner.problems import spelling
from lt_tuner.problems.formats import FORMAT_SPECS, MIXED, SPEC_OF_SCALE_MODE, WEIGHT_MODES
from lt_tuner.problems.problem import Problem, ceil_div, is_full_fp32, same_at_every_m, storage_dtype

GLUS = (None, "silu", "gelu", "gelu_tanh")  # the activations of a GLU, in the order of epilogue.cuh
SWIGLU_OAI = "swiglu_oai"  # gpt-oss's GLU, which only experts have
EXPERT_GLUS = (*GLUS, SWIGLU_OAI)
FUSED_DENSE, FUSED_MIXED = "fused_linear", "fused_mixed_linear"
MOST_MATRICES = 4
MOST_TOKENS = 16  # that every card fuses with weights of any format, and that cuBLASLt leaves to our kernels
MOST_SKINNY_TOKENS = 32
_MOST_FP8_TOKENS = 384  # beyond it FP8's own tensor cores are faster, though x must be rounded for them
TOKEN_MULTIPLE = 16  # of the tiles into which more than the skinny kernels' rows are cut
MOST_TILED_GELU_TOKENS = 64  # beyond it cuBLASLt and a pass for the GELU beat our 16-bit tiles
MOST_SIBLING_ROWS = 256  # beyond it each wide product fills the card, so joining them gains nothing
_WIDEST_ENCODER = 1536
WIDTH_MULTIPLE = 8  # of a result that another follows, so that all start on 16 bytes

_HALVES = ("fp16", "bf16")
_WORDS = {
    "norm": "rmsnorm",
    "residual": "",
    "silu": "swiglu",
    "gelu": "geluerf",
    "gelu_tanh": "",
    SWIGLU_OAI: "",
    "addend": "",
}
MIXING_MODES = {mode for mode, each in SPEC_OF_SCALE_MODE.items() if each.mixes}
_MODES = dict.fromkeys(WEIGHT_MODES, "")


class Fusion(NamedTuple):
    """What is fused with a product. `widths` are the rows of each weight matrix, which N adds up."""

    widths: tuple[int, ...]
    norm: bool = False
    glu: str | None = None
    residual: bool = False
    addend: bool = False  # whether a matrix is added to each product, before any GLU
    modes: tuple[str, ...] = ()  # each weight matrix's scale mode, where they differ

    @property
    def results(self) -> tuple[int, ...]:
        """The widths of the results. A GLU makes one result of two products."""
        return self.widths[:1] if self.glu else self.widths

    @property
    def sides(self) -> int:
        """The number of products in each result."""
        return 2 if self.glu else 1

    def row_blocks(self, rows: int) -> int:
        """Returns how many blocks of so many rows cover all results. No block spans two."""
        return sum(ceil_div(width, rows) for width in self.results)

    def __str__(self) -> str:
        siblings = "+".join(map(str, self.results)) if len(self.results) > 1 else ""
        before = ["norm" * self.norm, siblings, "+".join(self.modes), "addend" * self.addend]
        return " ".join(filter(None, [*before, self.glu, "residual" * self.residual]))


@same_at_every_m
def fusion_of(problem: Problem) -> Fusion:
    """Returns a problem's fusion. An ordinary product's has one matrix, and nothing else."""
    fusion = parse_fusion(problem.fusion) if problem.fusion else Fusion(())
    return fusion._replace(widths=fusion.widths or (problem.n // fusion.sides,) * fusion.sides)


def scale_modes_of(problem: Problem) -> tuple[str, ...]:
    """Returns the scale mode of each weight matrix."""
    fusion = fusion_of(problem)
    return fusion.modes or (problem.scale_mode,) * len(fusion.widths)


def parse_fusion(value: object) -> Fusion:
    """Parses a fusion such as `norm,4096+1024+1024`, with widths only where they are written."""
    parts = re.findall(r"[^\s,]+", re.sub(r"\s*\+\s*", "+", " ".join(str(value).split())))
    sums = [part for part in parts if part[0].isdigit() and not part.startswith("128x128")]
    named = [part for part in parts if "+" in part and part not in sums and not part.startswith("norm")]
    modes = tuple(spelling.choose("scale mode", each, _MODES) for part in named for each in part.split("+"))
    words = [spelling.choose("fusion", part, _WORDS) for part in parts if part not in (*sums, *named)]
    glus = [word for word in words if word in EXPERT_GLUS]
    if len(sums) + len(glus) > 1:
        raise InputError("a fusion has one activation or one list of widths, such as 4096+1024+1024, at most")
    widths = tuple(spelling.parse_size("each width", each) for part in sums for each in part.split("+"))
    return Fusion(
        widths, "norm" in words, next(iter(glus), None), "residual" in words, "addend" in words, modes
    )


def most_fused_tokens(op: str, has_wgmma: bool = True) -> int | None:
    """Returns the most rows that our kernels take in a fused operation, or None if they take any number."""
    if op == FUSED_DENSE:
        return MOST_SKINNY_TOKENS
    if not has_wgmma:
        return MOST_TOKENS
    return _MOST_FP8_TOKENS if op == FORMAT_SPECS["fp8"].fused_op else None


def suits_our_kernels(problem: Problem, has_wgmma: bool = True) -> bool:
    most = most_fused_tokens(problem.op, has_wgmma) or problem.m
    return problem.dtype in _HALVES and problem.m <= most


def gains_on_many_rows(problem: Problem) -> bool:
    """Whether siblings or a residual are worth fusing with any number of rows."""
    return is_full_fp32(problem.dtype) or max(fusion_of(problem).widths) <= _WIDEST_ENCODER


def suits_cublaslt(problem: Problem) -> bool:
    fusion = fusion_of(problem)
    is_aligned = not any(size % WIDTH_MULTIPLE for size in (*fusion.widths, problem.k))
    is_plain = not (fusion.norm or fusion.glu or fusion.addend) and problem.dtype_b == problem.dtype
    return problem.m > MOST_TOKENS and is_aligned and is_plain


def objection(problem: Problem, has_wgmma: bool = True) -> str | None:
    """Returns why no plan computes the fused problem as a whole, if none does."""
    fusion = fusion_of(problem)
    if not problem.fusion:
        return "it needs a fusion, such as norm, 4096+1024+1024, silu or residual"
    if sum(fusion.widths) != problem.n:
        return f"N counts the rows of all its weights, {'+'.join(map(str, fusion.widths))}"
    if len(fusion.widths) > MOST_MATRICES:
        return f"it takes at most {MOST_MATRICES} weights"
    if any(width % WIDTH_MULTIPLE for width in fusion.results[:-1]):
        return f"each width but the last must be a multiple of {WIDTH_MULTIPLE}"
    if fusion.residual and len(fusion.results) > 1:
        return "a residual needs a single result"
    if problem.scale_mode != MIXED and fusion.modes:
        return f"weights of several formats are fused by {FUSED_MIXED}"
    if problem.scale_mode == MIXED and (
        len(set(fusion.modes)) < 2 or len(fusion.modes) != len(fusion.widths)
    ):
        return "its fusion must list each weight's scale mode, as in q4_k+q4_k+q5_k, and they must differ"
    if not MIXING_MODES.issuperset(fusion.modes):
        return f"{min(set(fusion.modes) - MIXING_MODES)} shares no launch with other formats"
    if fusion.glu not in GLUS:
        return f"only experts have {fusion.glu}"
    if fusion.addend and problem.has_bias:
        return "an addend takes the place of a bias"
    if problem.batch > 1:
        return "it takes no batch"
    if problem.out_dtype != storage_dtype(problem.dtype) or problem.out_dtype not in (*_HALVES, "fp32"):
        return "it takes and gives one of fp16, bf16 and fp32"
    if problem.dtype not in _HALVES and not (suits_cublaslt(problem) and len(set(fusion.widths)) == 1):
        return (
            f"fp32 is fused only above {MOST_TOKENS} rows, with a residual or with siblings of one width, "
            f"and that width and K must be multiples of {WIDTH_MULTIPLE}"
        )
    if not (suits_our_kernels(problem, has_wgmma) or suits_cublaslt(problem)):
        most = most_fused_tokens(problem.op, has_wgmma)
        if problem.op != FUSED_DENSE:
            return f"these weights are fused for up to {most} rows"
        if fusion.norm or fusion.glu or fusion.addend:
            return f"a norm, an addend or a GLU is fused for up to {most} rows"
        return f"above {most} rows, K and every width must be multiples of {WIDTH_MULTIPLE}"
    if problem.layout != "nt" or problem.activation:
        return "it takes layout nt, and no epilogue but a bias"
    for format in filter(None, map(SPEC_OF_SCALE_MODE.get, scale_modes_of(problem))):
        if problem.k % format.skinny_k:
            return f"K must be a multiple of {format.skinny_k}"
    return None
