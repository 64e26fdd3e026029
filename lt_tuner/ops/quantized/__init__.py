"""Products with quantised weights: `linear` in every format, and the GEMMs of two NVFP4 operands."""

from lt_tuner.ops.quantized.call import LINEARS

__all__ = ["LINEARS"]
