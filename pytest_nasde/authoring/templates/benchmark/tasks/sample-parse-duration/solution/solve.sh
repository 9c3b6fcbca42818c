#!/usr/bin/env bash
# What the `oracle` variant runs, to show that the task can be solved.
set -euo pipefail
cp "$NASDE_SOLUTION/durations.py" .
