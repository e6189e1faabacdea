"""Short depthwise convolutions."""
