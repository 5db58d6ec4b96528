#!/bin/bash
# Builds for the card in hand, then tests and times the kernels on it. Needs nvcc, cmake, ninja and a
# Python with the packages that docs/cuda.md lists, but no network. That page describes the stages
# and the variables below.
#
#   benchmarks/gpu_check.sh [STAGE...]
set -u -o pipefail
cd "$(dirname "$0")/.." || exit 2
export PYTHON=${PYTHON:-python3} OUT=${OUT:-build/gpu_check} TREE=${TREE:-build/gpu_check_cmake}
BUDGET=${BUDGET:-580} TEST_SECONDS=${TEST_SECONDS:-60} WORKERS=${WORKERS:-8}
read -ra TIMING_OPTIONS <<<"${TIMING_OPTIONS:-}"
export PYTHONPATH=$PWD/python TORCHRAGGED_REQUIRE_GPU=1 PYTHONUNBUFFERED=1

# The stages that are still to run divide the time that is left by these shares. So one that hangs
# leaves time for the others, and what one does not need goes to the later ones.
STAGES=(build check instructions tests compile attention cases sanitizer targets host wgmma sweep
  benchmark)
declare -A SHARE=([check]=12 [instructions]=6 [tests]=16 [compile]=12 [cases]=7 [sanitizer]=14
  [attention]=8 [targets]=12 [host]=4 [wgmma]=10 [sweep]=5 [benchmark]=2)
NOT_FOR_THIS_CARD=77

ask_python() {
  "$PYTHON" -c "import sys, pybind11, torch; print($1)"
}

capability() {
  "$PYTHON" -c 'import torch; print(*torch.cuda.get_device_capability(), sep=".")'
}

# A test that hangs in the driver ignores signals, so its timeout has to end the process.
PYTEST=("$PYTHON" -m pytest -q -p no:cacheprovider --tb=short --timeout-method=thread)

# In workers, which are replaced when a test hangs or faults.
gpu_tests() {
  local marks=$1
  shift
  "${PYTEST[@]}" --timeout="$TEST_SECONDS" -n "$WORKERS" -m "gpu and $marks" "$@"
}

# Without torch's caching allocator, each tensor is an allocation with bounds of its own.
sanitized_tests() {
  [ -e "$OUT/cases.txt" ] || stage_cases
  local tool jobs=() status=0
  for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
      --report-api-errors no --kernel-name kns=torchragged "${PYTEST[@]}" \
      --timeout=$((2 * TEST_SECONDS)) --cases="$OUT/cases.txt" -m "gpu and $1" tests/ops 2>&1 |
      sed -u "s/^/$tool: /" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return $status
}

time_rows() {
  "$PYTHON" benchmarks/run.py --device cuda --dtype bfloat16 "${TIMING_OPTIONS[@]}" "$@"
}

# With CMake alone, since setup.py needs a recent setuptools. The emulator, which later stages use,
# builds on the cores that nvcc leaves idle. -lineinfo lets the sanitizer name source lines.
stage_build() {
  local targets status=0
  targets=${TORCH_CUDA_ARCH_LIST:-$(capability)} || return
  cmake -S . -B "$TREE" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CUDA_FLAGS=-lineinfo \
    -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/python/torchragged" -DTORCH_CUDA_ARCH_LIST="$targets" \
    -DPython_EXECUTABLE="$(ask_python sys.executable)" -DTORCH_ROOT="$(ask_python '*torch.__path__')" \
    -Dpybind11_DIR="$(ask_python 'pybind11.get_cmake_dir()')" || return
  cmake -S tests/emulator -B build/emulator -G Ninja || return
  nice cmake --build build/emulator --target kernels probe | grep -v '^\[' &
  # Naming the CUDA library fails the stage if there is no nvcc.
  cmake --build "$TREE" --target torchragged_cuda all | sed -u '/^\[/d' || status=1
  wait
  return $status
}

stage_check() {
  "$PYTHON" -m torchragged check --device cuda --json "$OUT/check.json"
}

stage_instructions() {
  WORKERS=$((WORKERS > 0)) gpu_tests "not hopper" tests/cuda/test_instructions.py
}

# Only the files that can hold a GPU test, since the others import packages that may be missing.
# Of the slow tests, it takes those that nothing but a card can run.
stage_tests() {
  local files
  mapfile -t files < <(grep -rlE --include='test_*.py' '\(.*\bbackend\b|mark\.gpu' tests |
    grep -vE 'cuda/test_(instructions|compiled)\.py|^tests/attention/')
  gpu_tests "not hopper and (hardware or not slow)" "${files[@]}"
}

stage_compile() {
  WORKERS=$((WORKERS < 4 ? WORKERS : 4)) TEST_SECONDS=$((4 * TEST_SECONDS)) \
    gpu_tests "not hopper" tests/cuda/test_compiled.py
}

stage_attention() {
  WORKERS=$((WORKERS < 4 ? WORKERS : 4)) TEST_SECONDS=$((4 * TEST_SECONDS)) \
    gpu_tests "not slow" tests/attention/test_{cuda_calls,compiled_attention}.py &&
    time_rows --workloads photos crops --parts attention --match Attention --json "$OUT/attention.json"
}

stage_cases() {
  "$PYTHON" benchmarks/gpu/cases.py --cases "$OUT/cases.txt" -n "$WORKERS"
}

stage_sanitizer() {
  sanitized_tests "not hopper"
}

stage_targets() {
  time_rows --workloads photos crops --parts models ops --json "$OUT/targets.json" \
    --match "ResNet-50 training" crops "geometric mean" "Pooling, norms" depthwise
}

stage_host() {
  time_rows --workloads photos crops --parts steps host --json "$OUT/host.json" \
    --match ResNet-50 crops "Host time"
}

# Apart from the other stages, since these kernels are not the default.
stage_wgmma() {
  local card
  card=$(capability) || return
  [ "$card" = 9.0 ] || return $NOT_FOR_THIS_CARD
  WORKERS=$((WORKERS > 0)) gpu_tests "hopper and not slow" tests/cuda/test_instructions.py tests/ops &&
    time_rows --workloads photos --parts ops --match "geometric mean, forward" --option wgmma=1 &&
    sanitized_tests hopper &&
    stage_sweep --wgmma
}

stage_sweep() {
  "$PYTHON" benchmarks/gpu/sweep.py "${TIMING_OPTIONS[@]}" "$@"
}

stage_benchmark() {
  time_rows --workloads photos crops --parts ops models --json "$OUT/benchmark.json"
}

if [ "${1:-}" = --inside ]; then
  # Background jobs ignore the interrupt. `timeout` gave this stage a process group of its own.
  trap 'kill -KILL 0' INT
  "stage_$2"
  exit
fi

[ $# -gt 0 ] || set -- "${STAGES[@]}"
shares=0
for stage; do
  [[ " ${STAGES[*]} " = *" $stage "* ]] || { echo "no stage is called $stage: choose from ${STAGES[*]}" >&2; exit 2; }
  shares=$((shares + ${SHARE[$stage]:-0}))
done
mkdir -p "$OUT"
rm -f "$OUT/cases.txt"  # It may name tests that have gone.
: >"$OUT/log.txt"

table=() failures=0 built=yes
for stage; do
  started=$SECONDS limit=$((BUDGET - SECONDS))
  if [ "$stage" != build ]; then  # Nothing runs without the build, so it takes what it needs.
    limit=$((limit * SHARE[$stage] / shares)) shares=$((shares - SHARE[$stage]))
  fi
  status=124
  if [ $built = no ]; then
    status=unbuilt
  elif [ "$limit" -gt 0 ]; then
    echo "== $stage, within $limit s" | tee -a "$OUT/log.txt"
    # Interrupted, pytest still reports the failures so far.
    TIMING_OPTIONS=${TIMING_OPTIONS[*]} timeout -s INT -k 5 "$limit" \
      benchmarks/gpu_check.sh --inside "$stage" 2>&1 | tee -a "$OUT/log.txt"
    status=${PIPESTATUS[0]}
  fi
  case $status in
    0) result=passed ;;
    "$NOT_FOR_THIS_CARD") result="not for this card" ;;
    unbuilt) result="not run: no build" ;;
    124 | 137) result="OUT OF TIME" failures=1 ;;
    *) result=FAILED failures=1 ;;
  esac
  [ "$stage" = build ] && [ "$status" != 0 ] && built=no
  table+=("$(printf '%-13s %-18s %4d s' "$stage" "$result" $((SECONDS - started)))")
done
printf '%s\n' "" "${table[@]}" | tee "$OUT/summary.txt"
exit $failures
