"""Generates LLVM IR from a cell's equations."""
