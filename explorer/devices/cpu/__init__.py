"""The CPU: NumPy, BLAS and numba kernels."""
