"""Scaled and masked softmax, which saves only its output."""
