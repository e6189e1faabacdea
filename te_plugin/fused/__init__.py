"""Stages and chains, which string the forward and backward halves of ops together."""
