#!/bin/bash
# Builds for the card in hand, then tests and times the kernels on it. Needs nvcc, cmake, ninja and a
# Python with the packages that docs/cuda.md lists, but no network. That page describes the stages.
#
#   benchmarks/gpu_check.sh [STAGE...]
#
# PYTHON names the interpreter, OUT the folder for the log, and BUDGET the seconds for the whole run.
set -u -o pipefail
cd "$(dirname "$0")/.." || exit 2
PYTHON=${PYTHON:-python3} OUT=${OUT:-build/gpu_check} BUDGET=${BUDGET:-580}
export PYTHON OUT PYTHONPATH=$PWD/python TORCHRAGGED_REQUIRE_GPU=1 PYTHONUNBUFFERED=1

# Each stage's most seconds, so that one that hangs leaves time for the others.
# The rows that have a target come first, and the whole table gets what is left.
STAGES=(build instructions tests targets wgmma sanitizer sweep benchmark)
declare -A LIMIT=([build]=150 [instructions]=60 [tests]=120 [targets]=120 [wgmma]=100
  [sanitizer]=100 [sweep]=60 [benchmark]=600)
NOT_FOR_THIS_CARD=77

capability() {
  "$PYTHON" -c 'import torch; print(*torch.cuda.get_device_capability(), sep=".")'
}

gpu_tests() {
  "$PYTHON" -m pytest -q -p no:cacheprovider --tb=short "$@"
}

# Without torch's caching allocator, each tensor is an allocation with bounds of its own.
sanitized_tests() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --report-api-errors no --kernel-name kns=torchragged "$PYTHON" -m pytest -q \
    -p no:cacheprovider --tb=short tests/ops -m "$2 and not slow" \
    -k "not opcheck and not 32_bits and not derivatives" --every 11
}

time_rows() {
  "$PYTHON" benchmarks/run.py --device cuda --dtype bfloat16 --workloads photos "$@"
}

stage_build() {
  TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$(capability)} || return
  export TORCH_CUDA_ARCH_LIST
  "$PYTHON" setup.py -q build_ext --inplace && test -e python/torchragged/libtorchragged_cuda.so
}

stage_instructions() {
  gpu_tests tests/cuda/test_instructions.py -m "gpu and not hopper"
}

# Only the files that can hold a GPU test, since the others import packages that may be missing.
stage_tests() {
  local files
  mapfile -t files < <(grep -rlE --include='test_*.py' '\(.*\bbackend\b|^pytestmark.*gpu' tests)
  gpu_tests "${files[@]}" -m "gpu and not hopper" -n 8
}

stage_sanitizer() {
  local tool jobs=() status=0
  for tool in memcheck racecheck synccheck; do
    sanitized_tests $tool "gpu and not hopper" 2>&1 | sed -u "s/^/$tool: /" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return $status
}

stage_targets() {
  local status=0
  time_rows --parts models --match "ResNet-50 training" || status=1
  time_rows --parts ops --match "geometric mean" || status=1
  time_rows --parts ops --match "Pooling, norms" || status=1
  time_rows --parts ops --match depthwise || status=1
  return $status
}

stage_benchmark() {
  time_rows --parts ops models --json "$OUT/benchmark.json"
}

# In processes of its own, since a fault on the card would fail every later test of the process.
stage_wgmma() {
  local card
  card=$(capability) || return
  [ "$card" = 9.0 ] || return $NOT_FOR_THIS_CARD
  gpu_tests tests/cuda/test_instructions.py tests/ops -m "gpu and hopper" &&
    time_rows --parts ops --match "geometric mean, forward" --option wgmma=1 &&
    "$PYTHON" benchmarks/gpu/sweep.py --wgmma &&
    sanitized_tests memcheck "gpu and hopper"
}

stage_sweep() {
  "$PYTHON" benchmarks/gpu/sweep.py
}

if [ "${1:-}" = --inside ]; then
  "stage_$2"
  exit
fi

[ $# -gt 0 ] || set -- "${STAGES[@]}"
for stage; do
  [ -n "${LIMIT[$stage]:-}" ] || { echo "no stage is called $stage: choose from ${STAGES[*]}" >&2; exit 2; }
done
mkdir -p "$OUT"
: >"$OUT/log.txt"

table=() failures=0
for stage; do
  started=$SECONDS limit=$((BUDGET - SECONDS))
  # Alone, a stage may take the whole budget.
  [ $# -gt 1 ] && [ "${LIMIT[$stage]}" -lt $limit ] && limit=${LIMIT[$stage]}
  echo "== $stage" | tee -a "$OUT/log.txt"
  status=124
  if [ "$limit" -gt 0 ]; then
    # Interrupted, pytest still reports the failures so far.
    timeout -s INT -k 5 "$limit" benchmarks/gpu_check.sh --inside "$stage" 2>&1 | tee -a "$OUT/log.txt"
    status=${PIPESTATUS[0]}
  fi
  case $status in
    0) result=passed ;;
    "$NOT_FOR_THIS_CARD") result="not for this card" ;;
    124 | 137) result="OUT OF TIME" failures=1 ;;
    *) result=FAILED failures=1 ;;
  esac
  table+=("$(printf '%-13s %-18s %4d s' "$stage" "$result" $((SECONDS - started)))")
done
printf '%s\n' "" "${table[@]}" | tee "$OUT/summary.txt"
exit $failures
