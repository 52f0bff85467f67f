#!/usr/bin/env bash
# Makes a snapshot in which a JVM has started, compiled a server and answered once. Then: TAG/run ask 1000
set -euo pipefail
(($# == 1)) || { echo "usage: $0 TAG" >&2; exit 2; }
here=$(dirname "$0")

forkd bake "$1" --debian default-jdk-headless --memory 1G \
    --copy "$here/Primes.java:/srv/" --copy "$here/ask:/usr/local/bin/" \
    --start 'java /srv/Primes.java &' \
    --start 'timeout 100 sh -c "until ask 20000 2>/dev/null; do sleep 0.2; done"'
