"""Turns other tools' tasks into ours, and names what cannot be carried over."""
