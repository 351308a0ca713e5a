"""Batched prediction, evaluation and text generation."""

# If this environment variable is 1, a job runs in NumPy where that is faster than compiling kernels for it. That suits
# a process that runs one job. Otherwise every job uses the kernels, which are compiled once.
DEFER_JIT_VARIABLE = "RNNBUILD_DEFER_JIT"
