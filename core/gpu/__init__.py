"""What a kernel's block needs of an NVIDIA GPU, in plain arithmetic.

The compiler writes kernels and ranks their starts by it, and the filter learns from it.
"""
