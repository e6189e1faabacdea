"""Reads what a model computes from its logits, as formulas in a few statistics of each token."""
