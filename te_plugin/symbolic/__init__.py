"""Expressions over logical axes: one reader, one simplifier, and one way back to JAX."""
