"""alpha * (x @ weights.T) + bias, for weights that our kernels decode; and two such products, gated."""
