#!/usr/bin/env bash
# Puts Helm and Prometheus in .venv, unless they are on PATH. Needs no root and starts no service.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { echo "setup: $*"; }

conda=$(command -v micromamba || command -v mamba || command -v conda || true)

provide() {
    local program=$1 package=$2 prefix=$PWD/.venv/$1
    PATH=.venv/bin:$PATH command -v "$program" >/dev/null && return
    rm -rf "$prefix" ".venv/bin/$program"
    if [ -n "$conda" ] && say "installing conda-forge's $package in .venv/$program" &&
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels \
            --channel conda-forge "$package" >/dev/null; then
        ln -s "../$program/bin/$program" ".venv/bin/$program"
    else
        rm -rf "$prefix"
        say "could not get $program from conda-forge; the tests that need it are skipped"
    fi
}

provide helm kubernetes-helm
provide prometheus prometheus
