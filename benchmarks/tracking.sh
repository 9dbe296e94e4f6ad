#!/bin/sh
# Trains and tests the runs behind the figures in docs/tracking-results.md and docs/forecasting.md.
# All but lung take one thread.
# Usage: benchmarks/tracking.sh FOLDER [CASE...]
set -eu
out=$1
shift
real=$(dirname "$0")/../../shared/data/4d-lung-113
traces=$real/../traces
marker='--columns frame,time,-,-,inhale --max-gap-s 2'
[ -d "$out/patients" ] || python -m benchmarks.tracking_patients "$out/patients"

train() { [ -f "$out/$name/weights.safetensors" ] || drrsim train --threads 1 "$@" -o "$out/$name"; }
evaluate() { drrsim evaluate "$out/$name" --threads 1 "$@"; }
each_trace() { for trace in "$traces/$1"/*; do echo --trace "$trace"; done; }
tuned() {
    drrsim finetune "$out/$name" --threads 1 --trace "$@" -o "$out/$name-$(basename "$1")"
    drrsim evaluate "$out/$name-$(basename "$1")" --threads 1 --trace "$@"
}
phantoms() { seq -f 'phantom:%g' "$1" "$2"; }

[ $# -gt 0 ] || set -- lung lung-arc lung-clean heart-10 diaphragm-20 dynamic-10 dynamic-30 arc cohort cohort-real \
    duck-net-small resnet50-small resnet50-images-small restormer-gaussian-small forecast lung-calypso lung-markers
for name in "$@"; do
    case $name in
    lung)
        train tracker "$real" --target Tumor_c40 --minutes 28 --threads 2
        evaluate
        ;;
    lung-arc)
        train tracker-arc "$real" --target Tumor_c40 --minutes 30
        evaluate --sequences 0 --no-sweep
        for shift in 0,0,0 4,-5,3; do
            day=$out/$name-$shift
            drrsim simulate "$real" --target Tumor_c40 --imager truebeam --gantry 180 --gantry-deg-per-s 6 --fps 7 \
                --duration 60 --signal irregular --baseline-mm $shift --degrade flat-panel --format dicom \
                --layer counts -o "$day"
            drrsim track "$out/$name" "$day/counts_tube1" --threads 1 -o "$day.csv"
            drrsim evaluate "$day.csv" --reference "$day/trajectory.csv"
        done
        ;;
    lung-clean)
        train tracker "$real" --target Tumor_c40 --degrade none --minutes 4
        evaluate --sequences 0
        ;;
    heart-10 | diaphragm-20)
        train tracker "$out/patients/$name.drrsim" --minutes "$([ "$name" = heart-10 ] && echo 8 || echo 4)"
        evaluate --sequences 0 --no-sweep --energy-kev 70 --noise-scale 1.5
        ;;
    dynamic-10 | dynamic-30)
        train tracker "$out/patients/$name.drrsim" --minutes 3
        evaluate --sequences 0 --no-sweep
        ;;
    arc)
        train tracker phantom --gantry 0:360 --couch -20:20 --minutes 4
        evaluate --sequences 0 --no-sweep --samples 300
        ;;
    cohort)
        train tracker-cohort $(phantoms 0 89) --cache-gib 13 --minutes 45
        evaluate $(phantoms 1000 1049) --sequences 0 --no-sweep
        ;;
    cohort-real)
        drrsim evaluate "$out/cohort" "$out"/patients/inserted-*.drrsim --threads 1 --sequences 0 --no-sweep \
            -o "$out/$name.html"
        ;;
    forecast)
        train trajvivit-small $(phantoms 0 11) "$real" --target Tumor_c40
        for trace in "$traces"/calypso/*; do tuned "$trace"; done
        for trace in "$traces"/chest-markers/*; do tuned "$trace" $marker; done
        ;;
    lung-calypso)
        drrsim evaluate "$out/lung" --threads 1 $(each_trace calypso) -o "$out/$name.html"
        ;;
    lung-markers)
        drrsim evaluate "$out/lung" --threads 1 $(each_trace chest-markers) $marker --duration 100 -o "$out/$name.html"
        ;;
    faster-rcnn-small)
        train "$name" phantom --minutes 3
        evaluate --sequences 0 --no-sweep --samples 300
        ;;
    restormer-*)
        train "$name" phantom
        ;;
    *)
        train "$name" phantom
        evaluate --sequences 1 --no-sweep --samples 300
        ;;
    esac
done
