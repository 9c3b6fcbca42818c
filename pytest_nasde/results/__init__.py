"""What a run leaves behind. Every report is made from these records."""
