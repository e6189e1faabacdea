"""Proves that a custom_vjp which loops over tiles is a head and its loss, and writes it whole."""
