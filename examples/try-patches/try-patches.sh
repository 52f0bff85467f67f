#!/usr/bin/env bash
# Branches a sandbox in the middle of its work, tries each patch in a fork of that moment, and
# carries on from the first that passes. If none does, the sandbox stays as it was.
#
# The patches apply in the sandbox's working directory (`cd DIR` in its ctl), with its `patch`.
set -euo pipefail
(($# >= 3)) || { echo "usage: $0 SANDBOX TEST-COMMAND PATCH..." >&2; exit 2; }
sandbox=$1 check=$2 patches=("${@:3}")
root=${FORKD_ROOT:-/forkd} before=try-$$ after=try-$$-passed

echo "branch $before" >"$sandbox/ctl"
trap 'rm -rf "${root:?}/$before" "${root:?}/$after"' EXIT

# Writing a job returns at once, so all the attempts run together.
for n in "${!patches[@]}"; do
    attempt=$root/$before/children/$n
    mkdir "$attempt" "$attempt/jobs/try"
    cat "${patches[n]}" >"$attempt/jobs/try/stdin"
    printf 'patch -p1 || exit\n%s\n' "$check" >"$attempt/jobs/try/exec"
done

for n in "${!patches[@]}"; do
    attempt=$root/$before/children/$n
    if [[ $(<"$attempt/jobs/try/exit") == 0 ]]; then
        echo "branch $after" >"$attempt/ctl"
        echo "restore $after" >"$sandbox/ctl"
        echo "kept ${patches[n]}"
        exit
    fi
    echo "${patches[n]} failed:" >&2
    cat "$attempt/jobs/try/stdout" "$attempt/jobs/try/stderr" >&2
done
exit 1
