#!/usr/bin/env bash
# A code interpreter: runs the Python on standard input in a fresh child, and keeps the figure that it drew.
set -euo pipefail
(($# == 2)) || { echo "usage: $0 TAG OUT.png <code.py" >&2; exit 2; }
snapshot=${FORKD_ROOT:-/forkd}/$1

# The child lasts for as long as this stays open.
exec {lease}<"$snapshot/children/.clone"
read -r -u "$lease" name
box=$snapshot/children/$name

printf 'timeout 5m\nenv MPLBACKEND=agg\n' >"$box/ctl"
"$box/run" --eval "$(cat)"
"$box/run" --eval 'import matplotlib.pyplot; matplotlib.pyplot.savefig("/tmp/figure.png")'
cat "$box/root/tmp/figure.png" >"$2"
