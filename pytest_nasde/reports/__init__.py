"""Ways to show stored results."""
