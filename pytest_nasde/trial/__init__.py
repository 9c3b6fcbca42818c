"""One trial, from a new sandbox to a stored record."""
