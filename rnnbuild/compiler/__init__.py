"""Compiles a trained model with no framework: `lowering` builds an `ir.Program`, and `backends` render it."""
