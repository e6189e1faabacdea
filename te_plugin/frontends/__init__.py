"""Linen, NNX and plain functions. Each turns a call into a function of its parameters."""
