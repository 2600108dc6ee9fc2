#!/usr/bin/env bash
# Creates .venv-vllm, with a CPU build of vLLM, and downloads the models that its tests use.
# That build stops at 0.32. Later releases are the official wheels, which run on its CPU kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

VENV=.venv-vllm
STAMP=$VENV/installed-from
LATER_RELEASES=(0.34 0.36)
MODELS=(HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolVLM-256M-Instruct)

say() { echo "setup: $*"; }
pip_install() { $VENV/bin/python -m pip --disable-pip-version-check install -qq --no-deps "$@"; }

wanted="$(cat pyproject.toml requirements/vllm.txt scripts/setup-vllm.sh | cksum) $(pwd -P)"
if [ "$(cat $STAMP 2>/dev/null)" != "$wanted" ]; then
    say "installing vLLM's CPU build in $VENV; this takes minutes and 3.5 GB"
    [ -x $VENV/bin/python ] || .venv/bin/python -m venv $VENV
    torch="$(grep '^torch==' requirements/vllm.txt)+cpu"
    pip_install "$torch" 2>/dev/null ||
        pip_install --index-url https://download.pytorch.org/whl/cpu "$torch"
    # The list is whole. It leaves out torchvision and torchaudio, whose wheels need a CUDA torch.
    pip_install --requirement requirements/vllm.txt
    pip_install --editable .
    echo "$wanted" >$STAMP
fi
mkdir -p $VENV/releases/0.32
for release in "${LATER_RELEASES[@]}"; do
    folder=$VENV/releases/$release
    [ ! -d "$folder" ] || continue
    say "installing vLLM $release"
    rm -rf "$folder.part"
    pip_install --target "$folder.part" "vllm==$release.0"
    ln -sr $VENV/lib/python*/site-packages/vllm/_C{,_AVX2,_AVX512}.abi3.so "$folder.part/vllm/"
    mv "$folder.part" "$folder"
done
$VENV/bin/python - "${MODELS[@]}" <<'END'
import sys
from huggingface_hub import snapshot_download

for model in sys.argv[1:]:
    snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors", "*.txt"])
END
