"""The cast: one pass over a source gives both layouts, the amax and the column sums."""
