#!/usr/bin/env bash
# Runs a host command against a database of its own, forked from the snapshot that bake.sh made.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 TAG COMMAND [ARG]..." >&2; exit 2; }
children=${FORKD_ROOT:-/forkd}/$1/children

# The child lasts while descriptor 3 is open, so it goes even if this script is killed.
exec 3<"$children/.clone"
read -r name <&3
trap 'rmdir "$children/$name"' EXIT

echo 'expose 5432' >"$children/$name/ctl"
IFS=: read -r PGHOST PGPORT <"$children/$name/ports/5432"
export PGHOST PGPORT PGUSER=postgres PGDATABASE=postgres PGSSLMODE=disable
"${@:2}" 3<&-
