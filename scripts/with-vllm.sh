#!/usr/bin/env bash
# Runs Python with one of the vLLM releases that scripts/setup-vllm.sh installed, on the CPU and
# with no network but loopback: scripts/with-vllm.sh 0.36 -m pytest tests/vllm_engine
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

release=$root/.venv-vllm/releases/$1
if [ ! -d "$release" ]; then
    echo "vLLM $1 is not installed; make setup-vllm installs: $(ls -m "${release%/*}")" >&2
    exit 2
fi
export PYTHONPATH=$release${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:$root/.venv/bin
# These give a CPU the model runner that GPUs use, whose Triton kernels are then interpreted.
export VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1
exec "$root/scripts/offline.sh" "$root/.venv-vllm/bin/python" "${@:2}"
