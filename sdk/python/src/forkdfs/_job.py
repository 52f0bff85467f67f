"""A job beside a sandbox's queue: starting it, and reading what comes of it."""

import codecs
import errno
import json
import os
import select
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from . import _tree
from ._place import GONE, Place
from .errors import (
    NotFoundException,
    SandboxException,
    SandboxNotRunningException,
    TimeoutException,
)

# A sandbox's metadata is kept among its settings under this name, and hidden from its jobs.
METADATA = "FORKDFS_METADATA"
CHUNK = 128 << 10
# Of one call's output, in the caller's memory.
MOST_KEPT = 256 << 20


def job_settings(
    timeout: float | None,
    envs: Mapping[str, str] | None = None,
    user: str | None = None,
    cwd: str | None = None,
) -> list[str]:
    lines = [f"timeout {_tree.duration(timeout)}", f"unenv {METADATA}", *_tree.env_lines(envs)]
    if user:
        lines.append(_tree.setting("user", "the user", user))
    if cwd:
        lines.append(_tree.setting("cd", "the directory", cwd))
    return lines


def argv(*arguments: str) -> bytes:
    return b"".join(_tree.encoded("the command", argument) + b"\0" for argument in arguments)


@dataclass(frozen=True)
class Ending:
    status: int
    reason: str


class Job:
    def __init__(self, place: Place, name: str) -> None:
        self.place = place
        self.name = name
        self.input_failure: OSError | None = None

    @classmethod
    @contextmanager
    def leased(cls, place: Place) -> Iterator["Job"]:
        """A job that ends with the block, or with this process."""
        with place.visit() as path:
            descriptor, name = _tree.lease(path / "jobs")
        try:
            yield cls(place, name)
        finally:
            os.close(descriptor)

    @contextmanager
    def visit(self) -> Iterator[Path]:
        with self.place.visit() as path:
            try:
                yield path / "jobs" / self.name
            except OSError as error:
                if error.errno in GONE and self.place.path:
                    raise NotFoundException(f"the sandbox has no job {self.name}") from error
                raise

    def start(self, kind: str, program: bytes, settings: Sequence[str]) -> None:
        with self.visit() as path:
            _tree.control(path, *settings)
            _tree.write(path / kind, program)

    def open_input(self) -> FileIO:
        with self.visit() as path:
            return FileIO(os.open(path / "stdin", os.O_WRONLY), "w")

    def info(self) -> dict[str, object]:
        with self.visit() as path:
            return dict(json.loads((path / "info").read_bytes()))

    def kill(self) -> bool:
        with suppress(NotFoundException), self.visit() as path, suppress(ProcessLookupError):
            _tree.control(path, "kill")
            return True
        return False

    def forget(self) -> None:
        """Frees its output. Someone who may only watch the sandbox leaves it."""
        with suppress(NotFoundException), self.visit() as path, suppress(PermissionError):
            path.rmdir()


class Output:
    """Both streams of a job as they arrive: pairs of whether it is stderr, and text.

    An interrupted iteration can be taken up again.
    """

    def __init__(self, job: Job, patience: float | None = None) -> None:
        self._job = job
        self._deadline = time.monotonic() + patience if patience else None
        self._poll = select.poll()
        with job.visit() as path, ExitStack() as files:
            self._exit = files.enter_context(FileIO(path / "exit"))
            streams = [files.enter_context(FileIO(path / name)) for name in ("stdout", "stderr")]
            self._files = files.pop_all()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._stderr = streams[1].fileno()
        self._decoders = {stream.fileno(): decoder("replace") for stream in streams}
        self._ready: list[int] = []
        for descriptor in self._decoders:
            self._poll.register(descriptor, select.POLLIN)

    def close(self) -> None:
        self._decoders.clear()
        self._files.close()

    def __iter__(self) -> "Output":
        return self

    def __next__(self) -> tuple[bool, str]:
        while self._decoders:
            if not self._ready:
                self._wait()
                continue
            descriptor = self._ready.pop(0)
            try:
                data = os.read(descriptor, CHUNK)
            except OSError as error:
                raise self._lost(error) from error
            text = self._decoders[descriptor].decode(data, final=not data)
            if not data:
                self._poll.unregister(descriptor)
                del self._decoders[descriptor]
            if text:
                return descriptor == self._stderr, text
        raise StopIteration

    def _wait(self) -> None:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutException("the time to wait is over; the command runs on")
        milliseconds = None if left is None else min(left, 3600) * 1000
        self._ready = [descriptor for descriptor, _ in self._poll.poll(milliseconds)]

    def _lost(self, error: OSError) -> SandboxException:
        if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
            return SandboxException("forkd's daemon stopped while the job was being read")
        return SandboxException(
            f"cannot read job {self._job.name} of {self._job.place.id}: {error}"
        )

    def ending(self) -> Ending:
        """How the job ended. It raises where that was no doing of the job's."""
        try:
            status = int(self._exit.readall())
        except OSError as error:
            raise self._lost(error) from error
        if cause := self._job.input_failure:
            raise SandboxException(
                f"cannot pass on the input, so the command was killed: {cause.strerror}"
            ) from cause
        reason = "exited"
        if status >= 124:  # A program can give these statuses too.
            try:
                reason = str(self._job.info()["reason"])
            except SandboxNotRunningException:
                raise
            except NotFoundException:
                reason = "removed"
        if reason == "timeout":
            raise TimeoutException("it ran past its timeout and was stopped; timeout=0 is no limit")
        if reason == "restored":
            raise SandboxNotRunningException("the sandbox was restored while this was running")
        if reason == "sandbox_failed":
            raise SandboxNotRunningException(
                f"the sandbox failed: {self._job.place.info()['failure']}"
            )
        return Ending(status, reason)


def run_tool(place: Place, what: str, user: str | None, *arguments: str) -> str:
    """Runs one of the guest's own programs on the SDK's behalf, and gives its brief output."""
    texts = ["", ""]
    with Job.leased(place) as job:
        job.start("argv", argv(*arguments), job_settings(None, user=user))
        output = Output(job)
        try:
            for is_stderr, text in output:
                texts[is_stderr] = (texts[is_stderr] + text)[:CHUNK]
            status = output.ending().status
        finally:
            output.close()
    if status != 0:
        raise SandboxException(f"cannot {what}: {texts[True].strip()[:1000]!r}")
    return texts[False]
