"""What no other rule takes. It is only reported."""
