#!/usr/bin/env bash
# The runs behind docs/results.md, made in the current folder.
# Usage: small_models.sh DATA 360m|olmo|1.7b|nolima
# DATA holds babilong/qa1/0k.json and so on, musique/dev_sample.jsonl and nolima/needle_set.json.
set -euo pipefail
data=$1 run=$2
detectors=locos,locos-total,locos-exact,attention,wu,atp

ablate() { locos ablate "$run" --draws 1 "$@"; }

# MODEL, the values of k for the two curves, and the k of every other comparison.
study() {
    locos detect "$1" -o "$run" --trials 64 --lengths 160 --detectors $detectors
    locos detect "$1" -o "$run-niah" --probes niah --holdout 0 --trials 16 --lengths 160 --detectors wu
    local wu=$run-niah/scores/wu.csv
    ablate --trials 100 --k "$2" --heads locos,locos-total
    ablate --trials 100 --k "$3" --heads "attention,wu,$wu,locos-exact,atp"
    ablate --trials 100 --k "$3" --heads locos,bottom,random,layer-random --draws 2
    local known=(--tasks cities,arithmetic --trials 40 --max-new-tokens 6)
    ablate "${known[@]}" --k "$2" --heads locos,locos-total
    ablate "${known[@]}" --k "$3" --heads random
    ablate --tasks text --trials 20 --k "$3" --heads locos,locos-total,random
    ablate --tasks "babilong:qa1:qa2=$data/babilong" --trials 40 --max-new-tokens 10 \
        --k "$3" --heads "locos,$wu,random"
}

case $run in
360m)
    detectors+=,all,needle-phi,answer-phi
    study HuggingFaceTB/SmolLM2-360M-Instruct 3,5,10,20 10
    ablate --trials 100 --k 10 --heads dla,contrastive,window,headkv-r2,srh,qr
    ;;
olmo) study allenai/OLMo-2-0425-1B-Instruct 3,5,10,20 10 ;;
1.7b) # The same, cut to what two cores do within an hour.
    locos detect HuggingFaceTB/SmolLM2-1.7B-Instruct -o "$run" --trials 32 --lengths 160 \
        --detectors $detectors
    ablate --trials 100 --k 20 --heads $detectors,bottom,random
    ablate --trials 100 --k 10 --heads locos,locos-total
    ablate --tasks cities,arithmetic --trials 40 --max-new-tokens 6 --k 10,20 \
        --heads locos,locos-total
    ablate --tasks text --trials 8 --k 20 --heads locos,locos-total
    ablate --tasks "babilong:qa1:qa2=$data/babilong" --trials 24 --max-new-tokens 10 --k 20 \
        --heads locos,wu,random
    ;;
nolima)
    locos detect HuggingFaceTB/SmolLM2-1.7B-Instruct -o "$run" --detectors $detectors \
        --probes "nolima=$data/nolima/needle_set.json" --holdout 0.5 --trials 32 --lengths 220 \
        --depths 3 --max-new-tokens 20
    ablate --trials 100 --k 20 --heads $detectors,random
    ;;
*) echo "There is no run called $run." >&2 && exit 2 ;;
esac
