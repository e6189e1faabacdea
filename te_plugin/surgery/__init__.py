"""Swapping: the passes over the traced program, their Flax front ends, and the report."""
