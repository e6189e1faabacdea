"""Runs a function that takes one device's arrays on arrays that are sharded."""
