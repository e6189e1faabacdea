"""Number formats, scale rules, and the values that a cast reads and writes."""
