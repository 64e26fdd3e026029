"""Storage formats of operands and scales, in plain torch. Everything here also runs on a CPU."""
