"""FP8 GEMMs that share a launch, or that compute an activation as they end."""
