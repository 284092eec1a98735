"""Loads generated code and launches its kernels, on the CPU and through CUDA."""
