"""The two implementations of a recurrence: fused kernels and TensorFlow ops."""
