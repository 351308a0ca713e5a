"""Builds an untrained network from a spec, and trains it."""
