"""GGML's Q5_1 blocks. A weight is `d * code + m`."""

from lt_tuner.formats.narrow_ggml import SmallBlocks
from lt_tuner.problems.formats import FORMAT_SPECS

FORMAT = SmallBlocks(FORMAT_SPECS["q5_1"], "Q5_1", has_m=True)
