"""Columns of text to typed columns with roles."""
