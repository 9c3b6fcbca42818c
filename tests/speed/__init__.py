"""`make bench`: timings as ratios, in one run. Nothing here is a test."""
