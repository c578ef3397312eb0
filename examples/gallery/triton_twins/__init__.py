"""The gallery's kernels in Triton, by the same algorithms.

Each file has CONFIGS, and `launch(**arguments, **config)`, which takes the arguments of the rocke
kernel. Tensors are dense unless a kernel takes strides. With TMA, a kernel's operands are tensor
descriptors, and otherwise pointers.
"""
