"""What users write: the project, its tasks and its variants."""
