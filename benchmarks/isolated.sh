#!/bin/sh
# Runs a command where loopback is the only network. Ray looks for outside addresses as it starts.
# It also gets a folder of its own, or it would try to join a cluster of an earlier run.
RAY_TMPDIR=$(mktemp -d /tmp/ray-XXXXXX)
trap 'rm -rf "$RAY_TMPDIR"' EXIT
export RAY_TMPDIR RAY_USAGE_STATS_ENABLED=0
unshare --map-root-user -n sh -c 'ip link set lo up && exec "$@"' sh "$@"
