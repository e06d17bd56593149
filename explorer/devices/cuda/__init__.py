"""The GPU: CuPy, cuBLAS and CUDA kernels."""
