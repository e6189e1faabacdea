"""A reference model and trainer, in stock Flax and optax. They use only the public API."""
