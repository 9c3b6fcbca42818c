"""Benchmarks of coding agents as pytest suites."""
