#!/usr/bin/env bash
# The comparison in docs/results.md: bash experiments/kv_cache.sh MODEL xquad.en.json FOLDER
set -euo pipefail
model=$1 xquad=$2 folder=$3

[[ -f $folder/kvzip.tsv ]] || python "$(dirname "$0")/kv_rivals.py" "$model" "$xquad" "$folder"
cd "$folder"
# Each ranking is found at the length that it is tested at, and the detectors get Fisher's probes.
locos detect "$model" -o run --detectors locos,qr --kinds what --level easy --needles 10 \
    --lengths 2048 --trials 60
locos compress run --heads fisher,locos,qr,kvzip.tsv,random --budgets 0.15,0.29 --bits 16 --length 2048 \
    --calibration-trials 60 --trials 150 --tasks xquad.jsonl --max-new-tokens 12 --long-reply 128 \
    "${@:4}"
