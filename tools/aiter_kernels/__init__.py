"""Launches of the hand-written kernels in a checkout of ROCm/aiter, a module for each family."""
