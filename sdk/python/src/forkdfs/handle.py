"""A command that has been started, and its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import FileIO

from . import _tree
from ._job import MOST_KEPT, Job, Output
from .errors import InvalidArgumentException, SandboxException

OnText = Callable[[str], object] | None

# The input of each command that this process started with `stdin=True`, by sandbox and job.
# The tree lets it be opened once, and takes its closing for the end.
inputs: dict[tuple[str, str], FileIO] = {}

REASONS = {
    "oom": "the guest ran out of memory",
    "output_limit": "the sandbox has no room for more output",
    "signal": "killed by a signal",
}


@dataclass
class CommandResult:
    stderr: str
    stdout: str
    exit_code: int
    error: str | None


class CommandExitException(SandboxException, CommandResult):
    """A command ended with a status other than 0. This is also its result."""

    def __init__(self, stderr: str, stdout: str, exit_code: int, error: str | None) -> None:
        SandboxException.__init__(self, stderr, stdout, exit_code, error)
        CommandResult.__init__(self, stderr, stdout, exit_code, error)

    __hash__ = SandboxException.__hash__

    def __str__(self) -> str:
        return f"the command failed ({self.error}):\n{self.stderr[-4000:]}".rstrip()


def send_input(job: Job, data: str | bytes) -> None:
    file = inputs.get((job.place.id, job.name))
    if file is None:
        raise InvalidArgumentException(
            "the command's input is not open here: only the process that ran it with "
            "stdin=True can send any, until it calls close_stdin"
        )
    with job.visit():
        try:
            _tree.write_all(file.fileno(), data.encode() if isinstance(data, str) else data)
        except BrokenPipeError as error:
            raise SandboxException("the command takes no more input") from error


def close_input(job: Job) -> None:
    if file := inputs.pop((job.place.id, job.name), None):
        file.close()


def close_inputs(sandbox_id: str) -> None:
    for key in tuple(inputs):
        if key[0] == sandbox_id and (file := inputs.pop(key, None)):
            file.close()


class CommandHandle:
    """A running command. Callbacks are called from `wait`, in the caller's thread."""

    def __init__(
        self,
        pid: int,
        job: Job,
        retain_output: bool,
        callbacks: tuple[OnText, OnText] = (None, None),
        patience: float | None = None,
    ) -> None:
        self._pid = pid
        self._job = job
        self._retain_output = retain_output
        self._callbacks = callbacks
        self._patience = patience
        self._texts: tuple[list[str], list[str]] = ([], [])
        self._kept = 0
        self._output: Output | None = None
        self._outcome: CommandResult | SandboxException | None = None

    @property
    def pid(self) -> int:
        """The command's number for `sandbox.commands`. No process in the guest has it."""
        return self._pid

    def __iter__(self) -> Iterator[tuple[str | None, str | None, None]]:
        """Gives `(stdout, None, None)` or `(None, stderr, None)` for each piece of output."""
        if self._outcome is not None:
            return
        output = self._output = self._output or Output(self._job, self._patience)
        for is_stderr, text in output:
            if self._retain_output:
                self._keep(is_stderr, text)
            yield (None, text, None) if is_stderr else (text, None, None)
        if self._outcome is None:
            self._outcome = self._conclude(output)
            output.close()
            close_input(self._job)
            self._job.forget()

    def _keep(self, is_stderr: bool, text: str) -> None:
        self._kept += len(text)
        if self._kept > MOST_KEPT:
            self.disconnect()
            raise SandboxException("the output is over 256 MiB; use retain_output=False, or a file")
        self._texts[is_stderr].append(text)

    def _conclude(self, output: Output) -> CommandResult | SandboxException:
        try:
            ending = output.ending()
        except SandboxException as error:
            return error
        stdout, stderr = map("".join, self._texts)
        if ending.status == 0:
            return CommandResult(stderr, stdout, 0, None)
        why = filter(None, [f"exit status {ending.status}", REASONS.get(ending.reason)])
        return CommandExitException(stderr, stdout, ending.status, ": ".join(why))

    def wait(
        self,
        on_pty: Callable[[bytes], object] | None = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> CommandResult:
        """Waits for the end. Raises `CommandExitException` unless the status is 0."""
        on_stdout, on_stderr = on_stdout or self._callbacks[0], on_stderr or self._callbacks[1]
        for stdout, stderr, _ in self:
            if stdout and on_stdout:
                on_stdout(stdout)
            if stderr and on_stderr:
                on_stderr(stderr)
        assert self._outcome is not None
        if isinstance(self._outcome, SandboxException):
            raise self._outcome
        return self._outcome

    def kill(self) -> bool:
        """Kills it and all that it started. False if it had ended."""
        return self._job.kill()

    def disconnect(self) -> None:
        """Stops reading, and leaves it running. `commands.connect` gives a new handle."""
        if self._outcome is None:
            self._outcome = SandboxException("this handle is disconnected; use commands.connect")
        if self._output is not None:
            self._output.close()

    def send_stdin(self, data: str | bytes, request_timeout: float | None = None) -> None:
        send_input(self._job, data)

    def close_stdin(self, request_timeout: float | None = None) -> None:
        close_input(self._job)
