"""A traced program as a graph, its views and layouts, and the only code that edits it."""
