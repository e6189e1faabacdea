"""Activations, plain and gated, and their gradients. `quant.sources` defines each."""
