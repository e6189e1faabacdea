"""The pass over a whole step: the state of delayed scaling, and the work across its loops."""
