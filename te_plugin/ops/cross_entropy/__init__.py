"""A head and the statistics of its logits, a chunk of tokens at a time."""
