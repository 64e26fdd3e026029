"""GGML's Q5_0 blocks. A weight is `d * (code - 16)`."""

from lt_tuner.formats.narrow_ggml import SmallBlocks
from lt_tuner.problems.formats import FORMAT_SPECS

FORMAT = SmallBlocks(FORMAT_SPECS["q5_0"], "Q5_0")
