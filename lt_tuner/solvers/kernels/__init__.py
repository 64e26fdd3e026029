"""Solvers for the CUDA kernels in `lt_tuner/kernels/`."""
