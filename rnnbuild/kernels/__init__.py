"""Compiles equations to machine code: a forward and a backward kernel that process full sequences."""
