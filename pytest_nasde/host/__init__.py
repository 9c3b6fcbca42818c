"""This machine: its cache, its programs, and what the processes of one run share."""
