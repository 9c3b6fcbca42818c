#!/usr/bin/env bash
set -euo pipefail

cp -R "$NASDE_SOLUTION/files/." "$NASDE_WORKDIR"
