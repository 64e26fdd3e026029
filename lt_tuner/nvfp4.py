"""Makes and reads the NVFP4 operands of `dispatcher.nvfp4_gemv`, on any device."""

from lt_tuner.formats.nvfp4 import dequantize, quantize, tile_scales, untile_scales

__all__ = ["dequantize", "quantize", "tile_scales", "untile_scales"]
