#!/usr/bin/env bash
# Every GPU test, then the GPU benchmark on the default back end and on Triton. Needs one 80 GB card and no network.
set -uo pipefail
cd "$(dirname "$0")/.."
python -m pytest -n 8 tests/{kernels,cache,runtime}
tests=$?
python -m eval.speed gpu && python -m eval.speed gpu --backend triton && exit "$tests"
