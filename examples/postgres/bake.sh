#!/usr/bin/env bash
# Makes a snapshot in which PostgreSQL is running, with a schema loaded.
set -euo pipefail
(($# == 2)) || { echo "usage: $0 TAG SCHEMA.sql" >&2; exit 2; }
tag=$1 schema=$2
base=${FORKD_ROOT:-/forkd}/$tag-base

forkd bake "$tag-base" --debian postgresql --memory 1G
trap 'rm -rf "$base"' EXIT
setup=$base/children/setup
mkdir "$setup"

# There is no password: whoever can reach the host's loopback may use an exposed database.
echo 'host all postgres 127.0.0.1/32 trust' >"$setup/root/etc/postgresql/15/main/pg_hba.conf"
"$setup/run" pg_ctlcluster 15 main start
"$setup/run" /usr/lib/postgresql/15/bin/psql -q -h 127.0.0.1 -U postgres -v ON_ERROR_STOP=1 <"$schema"
echo "branch $tag" >"$setup/ctl"
