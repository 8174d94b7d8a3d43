#!/usr/bin/env bash
# Measures every table of docs/quality.md, in about two hours on two CPU cores with bfloat16 instructions.
# That page says how the runs behind its figures differed from these.
# usage: eval/quality.sh WIKITEXT_2_TEST.txt LAMBADA_TEST.jsonl WORK_FOLDER
set -euo pipefail
text=$(realpath "$1") lambada=$(realpath "$2") work=$(realpath -m "$3")
cd "$(dirname "$0")/.."
small=HuggingFaceTB/SmolLM2-135M-Instruct large=HuggingFaceTB/SmolLM2-360M-Instruct gpt2=openai-community/gpt2
settings=(--window 128 --effort high --dtype bfloat16)

hf-swa convert $small "${settings[@]}" --full 0.25 --out "$work/convert-0.25"
hf-swa calibrate $small "${settings[@]}" --out "$work/calibrate-0.25"
hf-swa calibrate $small "${settings[@]}" --full 0.125 --scores "$work/calibrate-0.25/scores.json" --out "$work/calibrate-0.125"
hf-swa train $small "${settings[@]}" --full 0.125 --scores "$work/calibrate-0.25/scores.json" --out "$work/convert-0.125"
python -m eval.baselines $small "$work/baselines" --steps 120
hf-swa train $large "${settings[@]}" --full 0.25 --calibration-steps 60 --steps 40 --out "$work/360m"
hf-swa train gpt2-distill --out "$work/gpt2"

measure() { python -m eval.quality "$3" "$text" --base "${1#*/}" --method "$2" "${@:4}"; }
for options in "--length 2048" "--length 4096 --questions 100" "--length 8192 --questions 50"; do
  measure $small unpatched $small $options
  for full in 0.25 0.125; do measure $small "calibrate + LoRA" "$work/convert-$full" $options; done
done
for full in 0.125 0.25; do
  measure $small "calibrate alone" $small --pattern "$work/calibrate-$full/pattern.json"
  measure $small "DuoAttention's loss" $small --pattern "$work/baselines/duo-$full.json"
done
measure $small "alternating layers" $small --pattern "$work/baselines/alternating.json"
measure $small "window + sinks" $small --pattern "$work/baselines/window.json"
measure $large unpatched $large --questions 100
measure $large "calibrate + LoRA" "$work/360m" --questions 100
measure $gpt2 unpatched $gpt2 --length 1024 --questions 100
measure $gpt2 "calibrate + LoRA" "$work/gpt2" --length 1024 --questions 100

text=$lambada
measure $small unpatched $small
for full in 0.25 0.125; do measure $small "calibrate + LoRA" "$work/convert-$full"; done
python -m eval.quality_tables
