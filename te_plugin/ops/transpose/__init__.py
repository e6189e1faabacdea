"""Turns a row-wise tensor of bytes into a column-wise one, on one device."""
