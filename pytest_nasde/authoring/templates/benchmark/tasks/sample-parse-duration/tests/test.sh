#!/usr/bin/env bash
# Runs in the working directory once the agent has ended. The agent never sees this folder.
cp "$NASDE_TESTS/hidden_tests.py" .
if python3 -B -m unittest -v hidden_tests; then reward=1; else reward=0; fi
echo $reward > "$NASDE_LOGS/verifier/reward.txt"
