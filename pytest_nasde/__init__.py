"""Benchmarks of coding agents as pytest suites."""

__version__ = "0.1.0"
