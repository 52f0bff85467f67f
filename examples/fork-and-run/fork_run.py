#!/usr/bin/env python3
"""Runs a shell script in a fresh fork of a snapshot: fork_run.py TAG SCRIPT"""

import os
import sys
from pathlib import Path


def main(tag: str, script: str) -> int:
    root = Path(os.environ.get("FORKD_ROOT", "/forkd"))
    sandbox = root / tag / "children" / f"python-{os.getpid()}"
    sandbox.mkdir()
    try:
        (sandbox / "exec").write_text(script)
        sys.stdout.buffer.write((sandbox / "stdout").read_bytes())
        sys.stderr.buffer.write((sandbox / "stderr").read_bytes())
        return int((sandbox / "exit").read_text())
    finally:
        sandbox.rmdir()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
