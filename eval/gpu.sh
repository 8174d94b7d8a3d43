#!/usr/bin/env bash
# Every GPU test, then the GPU benchmark. Needs one 80 GB card and no network.
set -uo pipefail
cd "$(dirname "$0")/.."
python -m pytest -n 8 tests/test_{attention,masks,cache,generate,prefill,training,triton}.py
tests=$?
python -m eval.speed gpu --backend triton && exit "$tests"
