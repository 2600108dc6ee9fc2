#!/usr/bin/env bash
# Gives a worker pod a folder of its own on DISK_VOLUME, and points DISK_LINK at it.
#
# The pods of one node share a hostPath, and a pod's name does not outlast it. So the folders are
# numbered, and a pod locks one until its container ends.

# Returns 75 if another pod has the folder.
lock_folder() {
    local lock status
    mkdir -p -m 700 "$1" && exec {lock}>>"$1/lock" || return
    flock --nonblock --conflict-exit-code 75 "$lock" && ln -sT "$1" "$DISK_LINK" && return
    status=$?
    exec {lock}>&-
    return $status
}

claim_disk() {
    local slab number status
    rm -f "$DISK_LINK"
    # The latest slabs first: after a full stop, the others wait for those that last ran with them.
    while read -r slab; do
        lock_folder "${slab%/slabs/*}" && return
    done < <(ls -t "$DISK_VOLUME"/pod*/slabs/"$DEPLOYMENT_NAME"/*/slab 2>/dev/null)
    for ((number = 0; ; number++)); do
        lock_folder "$DISK_VOLUME/pod$number"
        status=$?
        [ $status = 75 ] || return $status
    done
}
