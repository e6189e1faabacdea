"""Linear attention and state-space layers: a state that decays, and that each token adds to."""
