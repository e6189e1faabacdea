"""The three GEMMs of a projection whose rows come in groups, each with a matrix of its own."""
