"""Transformations from one `Program` to another, and the analyses that they need."""
