"""Stands on the host between an agent and its model: holds the keys, and sees every call."""
