"""Writes exports, verifies each in its own runtime, and publishes them."""
