#!/usr/bin/env bash
# Creates .venv from the pinned versions. Does nothing if it is up to date.
#
#   PYTHON=python3.12      the interpreter, for a new .venv
#   KVCLUSTER_CUDA=none    or 12 or 13, in place of what the NVIDIA driver supports
set -euo pipefail
cd "$(dirname "$0")/.."

TORCH_INDEX=https://download.pytorch.org/whl
STAMP=.venv/installed-from

say() { echo "setup: $*"; }
fail() { say "$*" >&2; exit 1; }
pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }
pip_install() { pip install --quiet --quiet "$@"; } # errors only

driver_cuda() {
    local major
    major=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' || true)
    if [ "${major:-0}" -ge 13 ]; then echo 13; elif [ "${major:-0}" = 12 ]; then echo 12; else echo none; fi
}

create_venv() {
    local python
    for python in ${PYTHON:-python3 python3.12 python3.11 python3.13}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            say "creating .venv with $("$python" --version)"
            "$python" -m venv --clear .venv ||
                fail "$python cannot create a virtual environment; install python3-venv"
            return
        fi
    done
    fail "Python 3.11 or newer is needed; name one with PYTHON=/path/to/python"
}

# Installs one build of torch without its dependencies, which then come pinned from pip's own
# index. It tries pip's sources as configured before PyTorch's index.
install_torch_build() {
    local wanted="torch==$torch_version+$1"
    say "installing $wanted"
    pip_install --no-deps "$wanted" 2>/dev/null && return
    say "pip's sources do not have it; trying $TORCH_INDEX/$1"
    pip_install --no-deps --retries 1 --timeout 20 --index-url "$TORCH_INDEX/$1" "$wanted" 2>/dev/null
}

[ "$(uname -s)" = Linux ] || fail "kvcluster runs on Linux only"
cuda=${KVCLUSTER_CUDA:-$(driver_cuda)}
[[ $cuda =~ ^(none|12|13)$ ]] || fail "KVCLUSTER_CUDA must be none, 12 or 13"
inputs=(pyproject.toml requirements/*.txt scripts/setup-venv.sh kvcluster/copy/*.c)
wanted="$cuda $(cat "${inputs[@]}" | cksum) $(pwd -P)"
installed=$(cat $STAMP 2>/dev/null || true)
if [ "$installed" = "$wanted" ] && [ -x .venv/bin/python ]; then exit 0; fi

# The two cupy builds overwrite each other's files, and a moved .venv points to its old folder.
if [[ -n $installed && $installed != "$cuda "*" $(pwd -P)" ]] || ! pip --version >/dev/null 2>&1; then
    create_venv
fi

torch_version=$(sed -n 's/^torch==//p' requirements/pins.txt)
pins=(--constraint requirements/pins.txt)
if [ "$cuda" = 12 ]; then
    install_torch_build cu126 ||
        fail "no CUDA 12 build of torch is within reach; update the driver or set KVCLUSTER_CUDA=none"
    extras=dev,cuda12
elif [ "$cuda" = none ] && install_torch_build cpu; then
    pins+=(--constraint requirements/pins-cpu.txt)
    extras=dev,nvrtc
else
    say "installing the default build of torch $torch_version, for CUDA 13 (several GB)"
    pip_install --no-deps "torch===$torch_version" # === refuses a +cpu build
    extras=dev,cuda13
fi
say "installing kvcluster[$extras] with Ray, transformers and the test tools; this takes minutes"
pip_install "${pins[@]}" --editable ".[$extras]"
echo "$wanted" >$STAMP
say ".venv is ready"
