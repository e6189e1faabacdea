"""The state of delayed scaling."""
