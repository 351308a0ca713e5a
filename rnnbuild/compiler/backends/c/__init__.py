"""Renders a program as one C99 file and its header."""

from rnnbuild.compiler.backends.c.source import Source

__all__ = ["Source"]
