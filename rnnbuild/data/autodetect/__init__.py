"""The heuristics with which `rnnbuild init` generates a spec."""
