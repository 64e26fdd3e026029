"""The table of weight formats. A row's name is also that of its folder in formats/, which has the code."""

from dataclasses import dataclass

_HALVES = ("fp16", "bf16")
_FLOATS = (*_HALVES, "fp32")
DESC_ACT = "_desc_act"  # ends the scale mode of weights whose columns are sorted by their groups
MIXED = "mixed"  # the scale mode and the `dtype_b` of fused siblings whose formats differ
_INT4_MODES = ("g128", "g64", "g32")
_WIDE_MXFP4 = "mxfp4_wide"


@dataclass(frozen=True)
class FormatSpec:
    """What problems, files and the command line know of a weight format."""

    name: str
    title: str  # as its owner spells it
    dtype: str  # of a code, and so a problem's `dtype_b`
    scale_modes: tuple[str, ...]  # the default first. No two formats share one
    block: int  # K is a multiple of it
    skinny_k: int = 64  # and of this, for the skinny kernel and for fusion
    x_dtypes: tuple[str, ...] = _HALVES
    has_tiles: bool = False  # whether its scales may be tiled, and its matrices come in batches
    plain_op: str = ""  # set where `op` may round x to the weights' type: the operation that never does

    @property
    def op(self) -> str:
        return f"{self.name}_linear"

    @property
    def ops(self) -> tuple[str, ...]:
        """The names of its linear products. The last never rounds x."""
        return (self.op, self.plain_op) if self.plain_op else (self.op,)

    @property
    def fused_op(self) -> str:
        return f"fused_{self.op}"

    @property
    def mixes(self) -> bool:
        """Whether it shares a launch with siblings of other formats."""
        return self.dtype.startswith("int")


def _ggml(name: str, title: str, bits: int, block: int) -> FormatSpec:
    return FormatSpec(name, title, f"int{bits}", (title.lower(),), block, block, _FLOATS)


FORMAT_SPECS = {
    each.name: each
    for each in (
        FormatSpec(
            "int4",
            "int4",
            "int4",
            (*_INT4_MODES, *(each + DESC_ACT for each in _INT4_MODES), "q4_0"),
            block=32,
            skinny_k=32,
            x_dtypes=_FLOATS,
        ),
        _ggml("q2k", "Q2_K", 2, 256),
        _ggml("q3k", "Q3_K", 3, 256),
        _ggml("q4k", "Q4_K", 4, 256),
        _ggml("q5k", "Q5_K", 5, 256),
        _ggml("q6k", "Q6_K", 6, 256),
        _ggml("q4_1", "Q4_1", 4, 32),
        _ggml("q5_0", "Q5_0", 5, 32),
        _ggml("q5_1", "Q5_1", 5, 32),
        _ggml("q8_0", "Q8_0", 8, 32),
        _ggml("iq4_nl", "IQ4_NL", 4, 32),
        _ggml("iq4_xs", "IQ4_XS", 4, 256),
        FormatSpec("mxfp4", "MXFP4", "fp4_e2m1", ("mxfp4", _WIDE_MXFP4), block=32, skinny_k=32),
        FormatSpec("nvfp4", "NVFP4", "fp4_e2m1", ("nvfp4",), block=16, has_tiles=True),
        FormatSpec(
            "fp8", "FP8", "fp8_e4m3", ("tensor", "row", "128x128"), 1, skinny_k=16, plain_op="w8a16_linear"
        ),
    )
}
SPEC_OF_SCALE_MODE = {mode: each for each in FORMAT_SPECS.values() for mode in each.scale_modes}
WEIGHT_MODES = tuple(SPEC_OF_SCALE_MODE)
SPEC_OF_SCALE_MODE["1x128"] = FORMAT_SPECS["fp8"]  # which only `scaled_matmul` takes


def type_objection(scale_mode: str, dtype: str) -> str | None:
    """Returns why no kernel multiplies such weights by x of a type that their format takes, if none does."""
    return (
        f"the scales of {scale_mode} need x in bf16"
        if scale_mode == _WIDE_MXFP4 and dtype != "bf16"
        else None
    )
