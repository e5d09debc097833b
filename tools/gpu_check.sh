#!/usr/bin/env bash
# The whole check of the CUDA kernels on a GPU, without a network. It needs nvcc, compute-sanitizer, a CUDA
# build of torch, numpy, pytest, hypothesis, pybind11 and ninja; the benchmark also needs onnx and tqdm.
#
#   tools/gpu_check.sh [build] [tests] [sanitizers] [bench] [sweep]     (default: all five)
#
# Logs go to $OUT, or build/gpu_check. Time limits hold each part to under eight minutes; on a machine with
# few cores, multiply them with SLOWER=3. A job that reaches its limit has failed. It is interrupted, not
# killed, so that pytest still prints the failures so far.
set -uo pipefail
cd "$(dirname "$0")/.."
logs=${OUT:-build/gpu_check}
mkdir -p "$logs"
: >"$logs/summary.txt"
export OMP_NUM_THREADS=1

schedules=(stepwise tiled block cluster grid)
pytest=(python -m pytest -q -p no:cacheprovider --tb=short --maxfail=20)
# Tests that take the `device` fixture, whose ids then say cuda.
ordinary=(tests bench/tests --ignore=tests/{cuda,importers,integration/test_onnx.py} -k cuda)
# The benchmark's own tests need more packages, and one failed import would stop every test.
python -c 'import matplotlib, onnx, onnxruntime' 2>/dev/null || ordinary+=(--ignore=bench/tests/test_bench.py)
numerical=(tests/kernels/test_{accuracy,options,extreme_values,random_problems}.py bench/tests/test_peers.py -k cuda)

job() { # name, seconds, command
  local name=$1 limit=$(($2 * ${SLOWER:-1})) started=$SECONDS verdict=ok
  shift 2
  timeout --signal=INT --kill-after=15 "$limit" "$@" >"$logs/$name.log" 2>&1 || verdict="FAILED ($?)"
  printf '%-22s %-13s %4d s  %s\n' "$name" "$verdict" $((SECONDS - started)) "$(tail -n 1 "$logs/$name.log" | cut -c -90)" |
    tee -a "$logs/summary.txt"
  [[ $verdict == ok ]]
}

build() {
  job build 330 python setup.py build_ext --inplace || exit 1
  job self_check 60 python -m fused_rnn
}

tests() {
  job default 400 "${pytest[@]}" "${ordinary[@]}" &
  job schedules 400 "${pytest[@]}" tests/cuda/test_cuda_{schedules,hooks,loading}.py &
  job gpu 400 "${pytest[@]}" tests/cuda/test_cuda_gpu.py &
  for schedule in "${schedules[@]}"; do
    job "forced_$schedule" 400 env FUSED_RNN_CUDA_SCHEDULE="$schedule" "${pytest[@]}" "${numerical[@]}" &
  done
  wait
}

# Without torch's caching, each buffer is an allocation whose ends memcheck knows.
sanitizers() {
  for tool in memcheck racecheck; do
    local options=(--tool "$tool" --error-exitcode 1 --kernel-name kns=fused_rnn)
    # Counting clusters asks for sizes that a card may refuse.
    [[ $tool == memcheck ]] && options+=(--report-api-errors no)
    for schedule in "${schedules[@]}"; do
      job "${tool}_$schedule" 400 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
        compute-sanitizer "${options[@]}" \
        "${pytest[@]}" tests/cuda/test_cuda_schedules.py -k "sanitizer and $schedule" &
    done
  done
  wait
}

bench() {
  job bench 400 python -m bench --device cuda --quick --save "$logs/bench"
}

# Its log is JSON lines, from which to fit the costs in csrc/cuda/plan.cpp.
sweep() {
  job sweep 400 python -m bench.cuda_sweep
}

# Without a GPU the tests would only be skipped.
job gpu_present 20 python -c 'import torch; print(torch.cuda.get_device_name())' || exit 1
(($#)) || set -- build tests sanitizers bench sweep
for part; do
  case $part in
    build | tests | sanitizers | bench | sweep) "$part" ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
  esac
done
! grep -q FAILED "$logs/summary.txt"
