"""A head with its loss."""
