"""Random models, each compared with its swapped self. `python -m differential` runs many."""
