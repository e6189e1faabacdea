"""The gradient of a table whose rows are looked up."""
