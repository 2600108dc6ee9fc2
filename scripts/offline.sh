#!/usr/bin/env bash
# Runs a command in a network namespace of its own, which has only loopback.
# vLLM and other caches listen on every address and report usage unless they are stopped.
set -euo pipefail

export HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 LMCACHE_TRACK_USAGE=false
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
as_root=()
[ "$(id -u)" = 0 ] || as_root=(--map-root-user)

raise_loopback='
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
with socket.socket() as sock:
    fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])'
exec unshare --net "${as_root[@]}" python3 -c "$raise_loopback" "$@"
