"""Seeded language models, whole, that are compared with their stock selves on a GPU."""
