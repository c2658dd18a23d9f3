#!/usr/bin/env bash
# Builds, tests and benchmarks magus on a GPU host with no network. See docs/deployment.md.
#
#   gpu_check.sh --pack             where there is a network: fetch what the host lacks
#   gpu_check.sh [STAGE...]         on the host: all stages, or only these
#   gpu_check.sh --pack-tensorrt    likewise for TensorRT-RTX
#   gpu_check.sh --tensorrt         on the host: only the TensorRT checks
#   gpu_check.sh --device cpu --tiny
#
# Results go to $OUT, by default bench/results/gpu. It exits with 1 if any stage failed.
set -uo pipefail
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
OUT=${OUT:-bench/results/gpu}
WORK=${WORK:-build/gpu-check}
WHEELS=build/gpu-wheels
TENSORRT_PACK=build/gpu-tensorrt/tensorrt-rtx.tar.xz
TOTAL_S=525

# In order of worth: a stage gets its own limit, or what is left of the total if that is less.
declare -A LIMIT_S=([build]=60 [tests]=170 [model]=70 [decode]=70 [search]=100 [kernels]=110
  [attention]=40 [decode_int8]=60 [compiled_peer]=120 [wan]=450 [tensorrt]=450 [targets]=60)
ALL=(tests model decode search kernels attention decode_int8 compiled_peer wan)

download() {
  "$PYTHON" -m pip download --quiet --only-binary=:all: --python-version 3.12 \
    --platform=manylinux{_2_31,_2_28,_2_27,_2_26,_2_17,2014}_x86_64 --dest "$@"
}

pack() {
  rm -rf "$WHEELS"
  download "$WHEELS" pydantic ftfy importlib-metadata &&
    download "$WHEELS" --no-deps diffusers llguidance pillow-heif platformdirs xxhash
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
  [[ ${stages[*]} != tensorrt || ! -e $TENSORRT_PACK ]] ||
    "$PYTHON" -m tarfile --extract $TENSORRT_PACK "$WORK/site"
}

stage() {
  local name=$1 began=$SECONDS limit_s=${LIMIT_S[$1]} status="not run: out of time"
  shift
  if [[ $name != targets ]] && ((limit_s > TOTAL_S - SECONDS)); then
    limit_s=$((TOTAL_S - SECONDS))
  fi
  rm -f "$OUT/$name.json"
  if ((limit_s > 0)); then
    timeout --kill-after 3 "$limit_s" "$@" >"$OUT/$name.log" 2>&1
    case $? in
      0) status=ok ;;
      124 | 137) status="failed: over its $limit_s s" ;;
      *) status=failed ;;
    esac
    [[ $status == ok && $name != targets ]] || tail -n 30 "$OUT/$name.log"
  fi
  echo "$name: $status ($((SECONDS - began)) s)" | tee -a "$OUT/stages.txt"
  [[ $status == ok ]]
}

device=cuda flags=() stages=()
while (($#)); do
  case $1 in
    --pack) pack; exit ;;
    --pack-tensorrt) pack_tensorrt; exit ;;
    --build) stages=("${@:3}") device=$2; build; exit ;; # the build stage calls this
    --tensorrt) stages=(tensorrt) ;;
    --device) device=${2:?--device needs cpu or cuda} && shift ;;
    --tiny) flags+=(--tiny) ;;
    *) [[ " ${ALL[*]} " == *" $1 "* ]] || { echo "unknown argument $1; the stages: ${ALL[*]}" >&2; exit 2; }
       stages+=("$1") ;;
  esac
  shift
done
((${#stages[@]})) || stages=("${ALL[@]}")

mkdir -p "$OUT" "$WORK" && : >"$OUT/stages.txt" || exit
export PYTHONPATH=$WORK/site MAGUS_CACHE=$WORK/cache HF_HUB_OFFLINE=1
[[ $device != cpu ]] || export TRITON_INTERPRET=1

stage build bash bench/gpu_check.sh --build "$device" "${stages[@]}" || exit 1
failed=0
for name in "${stages[@]}" targets; do
  stage "$name" "$PYTHON" -m bench.gpu "$name" --device "$device" --work "$WORK" --out "$OUT" \
    "${flags[@]}" || failed=1
done
exit $failed
