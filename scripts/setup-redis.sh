#!/usr/bin/env bash
# Puts a Redis server in .venv, unless there is one on PATH. Needs no root and starts no service.
set -euo pipefail
cd "$(dirname "$0")/.."

PREFIX=$PWD/.venv/redis
PROGRAM=.venv/bin/redis-server

say() { echo "setup: $*"; }

# Of the program that kvcluster.deploy.local.find_redis_server would choose.
have_redis_7() {
    local program version
    program=$(PATH=.venv/bin:$PATH && { command -v redis-server || command -v valkey-server; }) || return
    version=$("$program" --version 2>/dev/null | sed -n 's/.* v=\([0-9]*\).*/\1/p')
    [ "${version:-0}" -ge 7 ]
}

from_conda_forge() {
    local conda
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    say "installing conda-forge's redis-server in .venv/redis"
    "$conda" create --yes --quiet --prefix "$PREFIX" --override-channels --channel conda-forge \
        'redis-server>=7' >/dev/null && ln -s ../redis/bin/redis-server $PROGRAM
}

# Unpacks the package and the libraries that the system lacks, using package lists of its own.
from_apt() {
    command -v apt-get >/dev/null || return
    say "unpacking the distribution's Redis package in .venv/redis"
    local apt=$PREFIX/apt package
    local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$apt"/{lists,archives}/partial "$PREFIX/bin"
    apt-get "${options[@]}" update || true # one broken source need not stop it
    apt-get "${options[@]}" install --download-only --reinstall --no-install-recommends redis-tools ||
        return
    for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$PREFIX" || return; done
    rm -r "$apt"
    # Debian ships one program, which is the server when it is called by that name.
    ln -s ../usr/bin/redis-check-rdb "$PREFIX/bin/redis-server"
    cat >$PROGRAM <<'END'
#!/bin/sh
prefix=${0%/*}/../redis
for folder in "$prefix"/usr/lib/*-linux-*; do
    export LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
done
exec "$prefix/bin/redis-server" "$@"
END
    chmod +x $PROGRAM
}

have_redis_7 && exit 0
for source in from_conda_forge from_apt; do
    rm -rf "$PREFIX" $PROGRAM
    if $source && have_redis_7; then
        say "$($PROGRAM --version | cut -d' ' -f1-3) is ready"
        exit 0
    fi
done
rm -rf "$PREFIX" $PROGRAM
say "could not get Redis 7 from conda-forge or apt; install redis-server or valkey-server."
say "The tests need it. Without any, the demo keeps its index in memory."
