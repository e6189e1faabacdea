"""Finds projections, norms and activations in a graph, however they were written."""
