"""Benchmarks on shapes that are drawn from a seed, beside each op's best peer.

From the `benchmarks` folder, `python -m drawn` runs them all on a Hopper GPU. A family is a module
with `GOALS`, `draw(seed)` and `case(problem)`; `gemm.py` is the example.
"""
