#!/bin/sh
# Runs a command where loopback is the only network. Ray looks for outside addresses as it starts.
export RAY_USAGE_STATS_ENABLED=0
exec unshare --map-root-user -n sh -c 'ip link set lo up && exec "$@"' sh "$@"
