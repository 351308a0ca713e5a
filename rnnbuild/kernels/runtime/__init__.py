"""Threads, buffers and work partitioning for the kernels."""
