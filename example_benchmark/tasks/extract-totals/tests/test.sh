#!/usr/bin/env bash
set -euo pipefail

mkdir -p "$NASDE_LOGS/verifier"
echo 0 > "$NASDE_LOGS/verifier/reward.txt"

cd "$NASDE_WORKDIR"
export PYTHONDONTWRITEBYTECODE=1
PYTHONPATH="$NASDE_TESTS" python3 -m unittest -v hidden_tests tests.test_book tests.test_cli tests.test_money 2>&1

echo 1 > "$NASDE_LOGS/verifier/reward.txt"
