"""Makes and reads the operands of the dispatcher's `nvfp4_*` functions, on any device."""

from lt_tuner.formats.nvfp4.codec import dequantize, quantize, tile_scales, untile_scales

__all__ = ["dequantize", "quantize", "tile_scales", "untile_scales"]
