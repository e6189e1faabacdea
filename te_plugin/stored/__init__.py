"""What opens the things that users have stored, under the names that those have in them."""
