"""Rows of a series to sequences and windows."""
