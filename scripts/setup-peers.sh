#!/usr/bin/env bash
# Creates .venv-lmcache and .venv-mooncake, each a thin layer over .venv-vllm. Needs no root.
# A peer that cannot be installed is left out, and the benchmarks report it as not measured.
set -euo pipefail
cd "$(dirname "$0")/.."

BASE=.venv-vllm

say() { echo "setup: $*"; }
site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Mooncake links to it even for TCP. The benchmarks put $1/libs on the library path.
unpack_libibverbs() {
    "$1/bin/python" -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")' 2>/dev/null && return
    command -v apt-get >/dev/null || { say "Mooncake needs libibverbs; install it"; return 1; }
    local apt=$PWD/$1/apt package
    local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$apt"/{lists,archives}/partial "$1/libs"
    apt-get "${options[@]}" update || true # one broken source need not stop it
    apt-get "${options[@]}" install --download-only --no-install-recommends libibverbs1 || return
    for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$apt/root" || return; done
    find "$apt/root" -name '*.so.*' -exec cp -P {} "$1/libs" \; && rm -r "$apt"
}

install() {
    local peer=$1 venv=.venv-$1
    $BASE/bin/python -m venv --without-pip "$venv" || return
    site_packages $BASE |
        $BASE/bin/python -c 'print(f"import site; site.addsitedir({input()!r})")' \
            >"$(site_packages "$venv")/base.pth" || return
    "$venv/bin/python" -m pip --disable-pip-version-check install -qq --no-deps \
        --ignore-installed --requirement "requirements/$peer.txt" || return
    [ "$peer" != mooncake ] || unpack_libibverbs "$venv"
}

[ -x $BASE/bin/python ] || { say "$BASE is missing; run make setup-peers"; exit 1; }
for peer in lmcache mooncake; do
    stamp=.venv-$peer/installed-from
    wanted="$(cat "requirements/$peer.txt" scripts/setup-peers.sh | cksum) $(pwd -P)"
    [ "$(cat $stamp 2>/dev/null)" != "$wanted" ] || continue
    say "installing $peer in .venv-$peer"
    rm -rf ".venv-$peer"
    if install $peer; then
        echo "$wanted" >$stamp
    else
        rm -rf ".venv-$peer"
        say "could not install $peer; it will be reported as not measured"
    fi
done
