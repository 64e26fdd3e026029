"""Products of unquantised matrices: `matmul` and `linear`."""

from lt_tuner.ops.matmul.call import AFFINE, LINEAR, MATMUL

__all__ = ["AFFINE", "LINEAR", "MATMUL"]
