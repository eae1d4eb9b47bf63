"""Grids, rounding, their gradients and the fused kernels."""
