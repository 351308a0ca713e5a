"""Kernels for the operations around the recurrence."""
