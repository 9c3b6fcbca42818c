"""Making benchmarks, and checking that they measure what they claim to."""
