"""LayerNorm and RMSNorm over the last axis, and their gradients."""
