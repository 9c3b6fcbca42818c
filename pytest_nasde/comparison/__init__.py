"""Whether one variant is better or worse than another."""
