"""Joining and parting many small float32 arrays, each in one launch."""
