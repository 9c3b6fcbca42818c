"""Turns the changes in a git history into validated tasks."""
