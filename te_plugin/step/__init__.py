"""The pass over a whole step, and the state of delayed scaling that it carries."""
