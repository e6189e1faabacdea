"""The `te-plugin` command."""
