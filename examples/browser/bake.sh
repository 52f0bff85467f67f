#!/usr/bin/env bash
# Makes a snapshot in which headless Chromium is running, with a tab that Python drives.
set -euo pipefail
(($# == 1)) || { echo "usage: $0 TAG" >&2; exit 2; }

# The virtual machine is the sandbox, so the browser's own is left off.
forkd bake "$1" --debian chromium,python3-websocket \
    --start 'chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking \
        --disable-component-update --remote-debugging-port=9222 about:blank &' \
    --warm "$(<"$(dirname "$0")/tab.py")" \
    --warm 'tab = Tab(); tab.visit("data:text/html,<p>warm")'
