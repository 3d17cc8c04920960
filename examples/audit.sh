#!/usr/bin/env bash
# Audit your own checkpoint as a release gate; exits 3 if over a tenth of attacks succeed:
#   audit.sh CHECKPOINT PHOTOS OUTPUT_DIR [TIME]
set -euo pipefail
advtools audit "$1" "$2" -o "$3" --budget "${4:-10m}" --fail-above 0.1
