#!/bin/sh
# Trains and tests the runs behind the figures in docs/tracking-results.md. All but lung take one thread.
# Usage: benchmarks/tracking.sh FOLDER [CASE...]
set -eu
out=$1
shift
real=$(dirname "$0")/../../shared/data/4d-lung-113
[ -d "$out/patients" ] || python -m benchmarks.tracking_patients "$out/patients"

train() { [ -f "$out/$name/weights.safetensors" ] || drrsim train --threads 1 "$@" -o "$out/$name"; }
evaluate() { drrsim evaluate "$out/$name" --threads 1 "$@"; }
phantoms() { seq -f 'phantom:%g' "$1" "$2"; }

[ $# -gt 0 ] || set -- lung lung-clean heart-10 diaphragm-20 dynamic-10 dynamic-30 arc cohort \
    duck-net-small resnet50-small resnet50-images-small restormer-gaussian-small
for name in "$@"; do
    case $name in
    lung)
        train tracker "$real" --target Tumor_c40 --minutes 28 --threads 2
        evaluate
        ;;
    lung-clean)
        train tracker "$real" --target Tumor_c40 --degrade none --minutes 4
        evaluate --sequences 0
        ;;
    heart-10 | diaphragm-20)
        train tracker "$out/patients/$name.drrsim" --minutes "$([ "$name" = heart-10 ] && echo 8 || echo 4)"
        evaluate --sequences 0 --energy-kev 70 --noise-scale 1.5
        ;;
    dynamic-10 | dynamic-30)
        train tracker "$out/patients/$name.drrsim" --minutes 3
        evaluate --sequences 0
        ;;
    arc)
        train tracker phantom --gantry 0:360 --couch -20:20 --minutes 6
        evaluate --sequences 0 --samples 300
        ;;
    cohort)
        train tracker-cohort $(phantoms 0 89) --cache-gib 13 --minutes 45
        evaluate $(phantoms 1000 1049) --sequences 0
        evaluate "$out"/patients/inserted-*.drrsim --sequences 0 -o "$out/$name/real.html" --overwrite
        ;;
    restormer-*)
        train "$name" phantom
        ;;
    *)
        train "$name" phantom
        evaluate --sequences 1 --samples 300
        ;;
    esac
done
