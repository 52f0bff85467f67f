#!/usr/bin/env bash
# Prints the text of each page, from a browser of its own. For pages on the web, give the snapshot `net public`.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 TAG URL..." >&2; exit 2; }

for url in "${@:2}"; do
    "${FORKD_ROOT:-/forkd}/$1/run" --timeout 5m --env "URL=$url" --eval 'import os; print(tab.visit(os.environ["URL"]))'
done
