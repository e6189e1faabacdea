"""Rotary positions, with or without an RMSNorm over each head before them."""
