#!/usr/bin/env bash
# TFA as one pipe, with no file left behind:  pipe.sh MODEL GUIDE CLASS PHOTOS
set -euo pipefail
advtools extract-features "$2" --model "$1" |
  advtools attention - --target "$3" |
  advtools attack "$4" --attention - |
  advtools evaluate -
