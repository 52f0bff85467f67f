"""Builds the Python SDK's wheel and installs it, with no network."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from trees import PROJECT

WORK = tempfile.TemporaryDirectory(prefix="forkdfs-wheel-")


@functools.cache
def installed():
    """The directory that holds forkdfs, and nothing else."""
    work = Path(WORK.name)
    build = "import sys, flit_core.buildapi as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, work], cwd=PROJECT / "sdk/python", check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    options = ["--no-index", "--root-user-action=ignore", "--target", work / "site"]
    subprocess.run([*pip, *options, *work.glob("*.whl")], check=True)
    return work / "site"
