"""The gradient of a lookup table."""
