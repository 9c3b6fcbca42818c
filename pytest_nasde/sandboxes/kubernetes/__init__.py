"""A pod per trial."""
