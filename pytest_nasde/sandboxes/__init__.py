"""Places where an agent works, apart from the host."""
