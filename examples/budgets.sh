#!/usr/bin/env bash
# One attention file, reused over several budgets:  budgets.sh MODEL GUIDE CLASS PHOTOS OUTPUT_DIR
set -euo pipefail
advtools extract-features "$2" --model "$1" | advtools attention - --target "$3" -o "$5/attention.h5"
for eps in 2 4 16; do
  advtools attack "$4" --attention "$5/attention.h5" --eps $eps -o "$5/eps-$eps.h5"
done
advtools evaluate "$5"/eps-{2,4,16}.h5 --markdown "$5/budgets.md"
