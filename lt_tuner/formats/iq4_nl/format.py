"""GGML's IQ4_NL blocks. A weight is `d` times one of 16 levels."""

from lt_tuner.formats.narrow_ggml import SmallBlocks
from lt_tuner.problems.formats import FORMAT_SPECS

FORMAT = SmallBlocks(FORMAT_SPECS["iq4_nl"], "Iq4Nl", is_iq4=True)
