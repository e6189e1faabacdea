"""`te.export`. The package has another name, since a module would hide the function."""
