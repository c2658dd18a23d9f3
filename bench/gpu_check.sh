#!/usr/bin/env bash
# Builds, tests and benchmarks magus on a GPU host with no network. See docs/deployment.md.
#
#   gpu_check.sh --pack             where there is a network: fetch what the host lacks
#   gpu_check.sh                    on the host: the main stages
#   gpu_check.sh switches           a second call: each optimisation, on and off
#   gpu_check.sh extras             a third: the kernels, int8 and the compiled peer
#   gpu_check.sh qwen               a fourth: Qwen3-VL-8B and Qwen3.5-9B
#   gpu_check.sh STAGE...           only these, such as wan, which needs a call of its own
#   gpu_check.sh --pack-tensorrt    as --pack, for TensorRT-RTX
#   gpu_check.sh --tensorrt         only the TensorRT checks; skipped on an H100
#   gpu_check.sh --device cpu --tiny
#
# A call ends within 9 minutes, and exits with 1 if a stage failed or found the time spent. The
# results of all calls add up in four files in $OUT, by default bench/results/gpu.
set -uo pipefail
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
OUT=${OUT:-bench/results/gpu}
WORK=${WORK:-build/gpu-check}
WHEELS=build/gpu-wheels
TENSORRT_PACK=build/gpu-tensorrt/tensorrt-rtx.tar.xz
TOTAL_S=525

# In order of worth: a stage gets its own limit, or what is left of the total if that is less.
MAIN=(tests model_tests doctor model decode search concurrent decode_int4 small)
SWITCHES=(cascade_attention overlap_scheduling speculative_decoding piecewise_graphs tower_graphs
  batched_sampling stream_priority repack_on_device)
EXTRAS=(kernels attention decode_int8 compiled_peer)
QWEN=(qwen3_vl qwen3_5) # each saves its own weights
ALL=("${MAIN[@]}" "${SWITCHES[@]}" "${EXTRAS[@]}" "${QWEN[@]}" wan tensorrt)
UNTIMED=(tests model_tests doctor model) # so they run side by side, before the others
MODELLESS=(tests model_tests doctor kernels attention "${QWEN[@]}" wan tensorrt)
USUAL_LIMIT_S=130
declare -A LIMIT_S=([tests]=240 [model_tests]=240 [doctor]=240 [kernels]=180
  [repack_on_device]=200 [wan]=500 [tensorrt]=500 [qwen3_vl]=240 [qwen3_5]=260)

is_among() {
  [[ " ${*:2} " == *" $1 "* ]]
}

download() {
  "$PYTHON" -m pip download --quiet --only-binary=:all: --python-version 3.12 \
    --platform=manylinux{_2_31,_2_28,_2_27,_2_26,_2_17,2014}_x86_64 --dest "$@"
}

pack() {
  rm -rf "$WHEELS"
  # A later pillow-heif is three times the size, and a host may limit what is sent to it.
  download "$WHEELS" pydantic ftfy &&
    download "$WHEELS" --no-deps 'av<19' cachetools diffusers importlib-metadata llguidance loky &&
    download "$WHEELS" --no-deps pillow-heif==1.1.1 platformdirs webencodings &&
    download "$WHEELS" --no-deps compressed-tensors loguru num2words # for the tests
}

pack_tensorrt() {
  local scratch=$WORK/tensorrt-wheels
  rm -rf "$scratch" && mkdir -p "$scratch/site" "$(dirname $TENSORRT_PACK)" &&
    download "$scratch" --no-deps tensorrt-rtx-cu13-{bindings,libs} &&
    unzip_all "$scratch" "$scratch/site" &&
    tar -cC "$scratch/site" . | xz --x86 --lzma2=preset=9e,dict=64MiB >$TENSORRT_PACK
}

unzip_all() {
  for wheel in "$1"/*.whl; do
    [[ ! -e $wheel ]] || "$PYTHON" -m zipfile --extract "$wheel" "$2" || return
  done
}

build() {
  MAGUS_NO_NATIVE=1 "$PYTHON" setup.py --quiet build \
    --build-lib "$WORK/site" --build-temp "$WORK/cmake" || return
  [[ $device == cpu ]] || unzip_all $WHEELS "$WORK/site"
  ! is_among tensorrt "${stages[@]}" || [[ ! -e $TENSORRT_PACK ]] ||
    "$PYTHON" -m tarfile --extract $TENSORRT_PACK "$WORK/site"
}

stage() {
  local name=$1 began=$SECONDS limit_s=${LIMIT_S[$1]:-$USUAL_LIMIT_S} status="not run: out of time"
  local log=$WORK/stages/$1.log
  shift
  ((limit_s <= TOTAL_S - SECONDS)) || limit_s=$((TOTAL_S - SECONDS))
  if ((limit_s > 0)); then
    rm -f "$WORK/stages/$name.json"
    timeout --kill-after 3 "$limit_s" "$@" >"$log" 2>&1
    case $? in
      0) status=ok ;;
      77) status=skipped ;;
      124 | 137) status="failed: over its $limit_s s" ;;
      *) status=failed ;;
    esac
    [[ $status == ok ]] || tail -n 30 "$log"
  fi
  echo "$name: $status ($((SECONDS - began)) s)"
  "$PYTHON" -m bench.gpu.results "$WORK" "$OUT" "$name" "$status" $((SECONDS - began)) &&
    is_among "$status" ok skipped
}

run() {
  stage "$1" "$PYTHON" -m bench.gpu "$1" --device "$device" --work "$WORK" "${flags[@]}"
}

device=cuda flags=() stages=()
while (($#)); do
  case $1 in
    --pack) pack; exit ;;
    --pack-tensorrt) pack_tensorrt; exit ;;
    --build) stages=("${@:3}") device=$2; build; exit ;; # the build stage calls this
    --tensorrt) stages+=(tensorrt) ;;
    --device) device=${2:?--device needs cpu or cuda} && shift ;;
    --tiny) flags+=(--tiny) ;;
    switches) stages+=("${SWITCHES[@]}") ;;
    extras) stages+=("${EXTRAS[@]}") ;;
    qwen) stages+=("${QWEN[@]}") ;;
    *) is_among "$1" "${ALL[@]}" ||
         { echo "unknown argument $1; use switches, extras, qwen or a stage: ${ALL[*]}" >&2; exit 2; }
       stages+=("$1") ;;
  esac
  shift
done
((${#stages[@]})) || stages=("${MAIN[@]}")
for name in "${stages[@]}"; do
  is_among "$name" "${MODELLESS[@]}" || is_among model "${stages[@]}" || stages+=(model)
done

mkdir -p "$OUT" "$WORK/stages" && WORK=$(realpath "$WORK") || exit
export PYTHONPATH=$WORK/site MAGUS_CACHE=$WORK/cache HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
[[ $device != cpu ]] || export TRITON_INTERPRET=1

stage build bash bench/gpu_check.sh --build "$device" "${stages[@]}" || exit 1
failed=0 started=()
for name in "${UNTIMED[@]}"; do
  is_among "$name" "${stages[@]}" || continue
  OMP_NUM_THREADS=${OMP_NUM_THREADS:-2} run "$name" &
  started+=($!)
done
for job in "${started[@]}"; do
  wait "$job" || failed=1
done
for name in "${stages[@]}"; do
  is_among "$name" "${UNTIMED[@]}" || run "$name" || failed=1
done
echo && cat "$OUT/summary.txt"
exit $failed
