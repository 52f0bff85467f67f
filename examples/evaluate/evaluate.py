#!/usr/bin/env python3
"""Runs many tasks, a few at a time, each in a fresh sandbox.

A task is a directory with repo/, solve.sh, which changes the repository, and check.sh,
which judges it. OUT gets results.json, and each task's patch and logs.
"""

import argparse
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def attempt(snapshot: Path, out: Path, timeout: str, task: Path) -> dict[str, int]:
    sandbox = snapshot / "children" / f"eval{os.getpid()}-{task.name}"
    results = out / task.name
    results.mkdir(parents=True, exist_ok=True)

    def run(script: str, output: str) -> int:
        with (results / output).open("wb") as log:
            command = [str(sandbox / "run"), "-c", script]
            return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    sandbox.mkdir()
    try:
        shutil.copytree(task / "repo", sandbox / "root/tmp/old", symlinks=True)
        (sandbox / "ctl").write_text(f"timeout {timeout}")
        if run("cp -a /tmp/old /tmp/new", "setup.log") != 0:
            raise RuntimeError(f"see {results / 'setup.log'}")
        (sandbox / "ctl").write_text("cd /tmp/new")
        solve = run((task / "solve.sh").read_text(), "solve.log")
        # Tools that read what untrusted code has written run in the guest too.
        run("cd /tmp && diff -ruN old new", "patch.diff")
        check = run((task / "check.sh").read_text(), "check.log")
        return {"solve": solve, "check": check}
    finally:
        sandbox.rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag")
    parser.add_argument("tasks", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--timeout", default="10m", help="for each step")
    args = parser.parse_args()

    snapshot = Path(os.environ.get("FORKD_ROOT", "/forkd")) / args.tag
    tasks = sorted(path for path in args.tasks.iterdir() if path.is_dir())
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = pool.map(partial(attempt, snapshot, args.out, args.timeout), tasks)
        results = {task.name: outcome for task, outcome in zip(tasks, outcomes)}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    passed = sum(outcome["check"] == 0 for outcome in results.values())
    print(f"{passed} of {len(tasks)} passed")


if __name__ == "__main__":
    main()
