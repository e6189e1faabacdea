"""What a swap did, and what quantization does to the numbers."""
