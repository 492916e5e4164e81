#!/usr/bin/env bash
# The runs behind docs/results.md, made in the current folder. A run that was stopped goes on.
# Usage: runs.sh DATA smol|granite|smol3|paper-small STAGE...
# DATA holds xquad/xquad.en.json, hotpotqa/dev_sample.json (103 rows of the distractor development
# set), nolima/needle_set.json, babilong/qa1/0k.json and babilong/qa2/0k.json. paper-small also needs
# niah, popqa (a sample of 600 rows), musique (200 rows) and babilong/qa3.
set -euo pipefail
data=$1 run=$2

case $run in
smol) model=HuggingFaceTB/SmolLM2-360M-Instruct most=20 ;;
granite) model=ibm-granite/granite-4.0-350m most=19 ;;
paper-small) model=HuggingFaceTB/SmolLM2-360M-Instruct ;;
smol3) model=HuggingFaceTB/SmolLM3-3B ;;
*) echo "There is no run called $run." >&2 && exit 2 ;;
esac
# Of the built-in probes, the two small models can do only easy "what" probes at 2,000 tokens.
probes=(--kinds what --level easy --max-new-tokens 50)

ablate() { locos ablate "$run" --trials 100 "$@"; }

heads() {
    locos detect "$model" -o "$run" "${probes[@]}" --trials 100 --lengths 160 \
        --ablation-lengths 2000 --ablation-needles 10 \
        --detectors locos,dla,locos-total,wu,attention,qr,locos-joint
}

retrieval() {
    ablate --heads locos-joint,locos-total --k 5,10 --tasks cities,arithmetic --trials 60
    ablate --heads locos --k 10,20 --tasks cities,arithmetic --trials 60
    ablate --heads locos --k 10,20
    ablate --heads locos-joint,locos-total,locos --k 5,10
    ablate --heads wu,attention,qr,bottom,random --k 10
}

# Lets the few cut replies finish.
longer() { ablate --heads locos --k 10 --max-new-tokens 400; }

downstream() {
    for limit in 128 400; do
        ablate --heads locos,random --k $most --max-new-tokens $limit --tasks "$1"
    done
}
xquad() { downstream "$data/xquad/xquad.en.json"; }
babilong() { downstream "babilong:qa1:qa2=$data/babilong"; }
# From a limit of 512 tokens, replies to different long prompts are written side by side.
hotpotqa() {
    ablate --heads locos,random --k $most --max-new-tokens 512 \
        --tasks "$data/hotpotqa/dev_sample.json"
}

at_length() {
    locos detect "$model" -o "$run-$1" "${probes[@]}" --trials "$2" --lengths "$1" --needles 10 \
        --detectors locos,wu,attention
}
at-2000() {
    at_length 2000 160
    ablate --heads "$run-2000/scores/locos.csv" --k 10,20
}
at-8000() { at_length 8000 280; }

# Usage: other_run NAME HELD-OUT-LENGTH TRIALS DETECTORS
other_run() {
    locos detect "$model" -o "$run-$1" "${probes[@]}" --trials "$3" --lengths 160 \
        --ablation-lengths "$2" --ablation-needles 10 --detectors "$4"
}
scopes() {
    if [[ $run == smol ]]; then size=(500 56); else size=(1000 100); fi
    other_run scopes "${size[@]}" locos,wu,locos-joint
    for scope in question all; do
        locos ablate "$run-scopes" --trials 100 --heads locos,locos-joint,wu,random --k 10 \
            --scope $scope
    done
}
long() {
    other_run long 8000 100 locos,wu,attention
    locos ablate "$run-long" --trials 120 --heads locos,wu,attention,bottom,random --k $most \
        --scope question
    cp -r "$run-long" "$run-lengths"
    locos ablate "$run-lengths" --heads locos,random --k $most --scope question \
        --ablation-lengths 1000
    locos report "$run-lengths" --figures figures
}

# 5% and 10% of the heads.
if [[ $run == smol ]]; then shares=24,48; else shares=22,45; fi
enough() {
    locos ablate "$run-circuit" --mode keep-only --heads locos-circuit,locos,qr,random --draws 2 \
        --k $shares "$@"
}
circuit-heads() {
    locos detect "$model" -o "$run-circuit" "${probes[@]}" --trials 200 --lengths 600 --needles 10 \
        --ablation-lengths 2000 --detectors locos,qr,locos-circuit
}
circuit() { enough --trials 240; }
# The README's picture is SmolLM2's figures/circuit.png.
circuit-figures() { locos report "$run-circuit" --figures figures; }
circuit-xquad() { enough --trials 100 --tasks "$data/xquad/xquad.en.json"; }
# Can locos-circuit stand in for locos-joint?
fitted() {
    other_run fitted 500 128 locos,locos-circuit,locos-joint
    both=(locos ablate "$run-fitted" --heads locos-circuit,locos-joint --k 5,10 --scope question)
    "${both[@]}" --tasks cities,arithmetic --trials 60
    "${both[@]}" --trials 120
}
circuit-short() { enough --heads "$run-fitted/scores/locos-circuit.csv" --paths 0; }
circuit-standard() {
    locos detect "$model" -o "$run-standard" --preset standard "${probes[@]}" \
        --detectors locos,locos-circuit
    enough --heads "$run-standard/scores/locos-circuit.csv" --paths 0
}

hard_detect() {
    locos detect "$model" -o "$1" --kinds who --level hard --trials "$2" --max-new-tokens 50 \
        --lengths 500 --ablation-lengths 500 --detectors "$3"
}
# One ranking serves both tests. NoLiMa has too few facts to split, and this way all are held out.
hard-heads() { hard_detect "$run" 96 locos,wu; }
# It reads every trial once a round, and counts the failed ones too, so it is given the first half.
hard-joint() { hard_detect "$run-joint" 48 locos-joint; }
joint=$run-joint/scores/locos-joint.csv

rq1() {
    ablate --heads "locos,wu,random,$joint" --k 10 --max-new-tokens 512 --tasks "$1"
    ablate --heads locos --k 20 --max-new-tokens 512 --tasks "$1"
}
hard() { rq1 probes; }
nolima() { rq1 "nolima=$data/nolima/needle_set.json"; }
recall() {
    ablate --heads "locos,$joint" --k 10 --max-new-tokens 128 --tasks cities,arithmetic --trials 60
}

thinking() {
    locos detect "$model" -o "$run-thinking" --thinking --kinds who --level hard --trials 4 \
        --lengths 400 --detectors locos,wu,attention
}

study() {
    locos study "$model" -o "$run" --preset paper-small --data "$data" --trials 96 \
        --lengths 400,600 --ablation-trials 48 --ablation-lengths 400 --k 21
}

for stage in "${@:3}"; do "$stage"; done
