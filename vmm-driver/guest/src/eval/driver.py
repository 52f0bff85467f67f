"""forkd's warm Python interpreter: runs the code that the agent sends on descriptor 3.

docs/runtimes.md specifies the protocol. Every fork runs `serve`, `reseed` and `evaluate`
before its first answer, so those paths stay short.
"""

from __future__ import annotations

import _socket
import ast
import gc
import io
import linecache
import os
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial, wraps
from types import FrameType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

CHANNEL = 3
SIGINT = int(signal.SIGINT)
# `signal.getsignal` tries to make an enum of each handler, and pays for an exception.
get_handler = sys.modules["_signal"].getsignal


class Seeds:
    """Reseeds the global random generators in a fork, except those that the user has seeded.

    It sits on `sys.meta_path` to wrap their seeding functions as they are imported.
    """

    MODULES = ("random", "numpy.random", "torch")

    def __init__(self) -> None:
        self.reseeders: dict[str, Callable[[], object]] = {}
        self.pinned: set[str] = set()
        for name in self.MODULES:
            if name in sys.modules:
                self.adopt(sys.modules[name])

    def reseed(self) -> None:
        for name, reseed in tuple(self.reseeders.items()):
            if name not in self.pinned:
                with suppress(Exception):  # One broken library must not stop the others.
                    reseed()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.MODULES:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = AfterImport(spec.loader, self.adopt)  # type: ignore[assignment]
                    return spec
        return None

    def adopt(self, module: Any) -> None:
        name = module.__name__
        self.pinned.discard(name)
        with suppress(AttributeError):  # A file of the user's may have the same name.
            if name == "random":
                self.reseeders[name] = module.seed
                self.wrap(name, [module], ["seed", "setstate"])
            elif name == "numpy.random":
                self.reseeders[name] = partial(reseed_numpy, module.set_state, module.seed)
                self.wrap(name, [module], ["seed", "set_state", "set_bit_generator"])
            else:
                self.reseeders[name] = module.default_generator.seed
                self.wrap(name, [module, module.random], ["seed", "manual_seed", "set_rng_state"])

    def wrap(self, name: str, modules: list[ModuleType], functions: list[str]) -> None:
        for module in modules:
            for function in functions:
                if hasattr(module, function):
                    setattr(module, function, self.noting(name, module, function))

    def noting(self, name: str, module: ModuleType, function: str) -> Callable[..., object]:
        original = getattr(module, function)

        @wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            result = original(*args, **kwargs)
            seed = args[0] if args else next((v for k, v in kwargs.items() if k != "version"), None)
            (self.pinned.discard if seed is None else self.pinned.add)(name)
            return result

        # pickle finds a function by these.
        wrapper.__module__, wrapper.__qualname__ = module.__name__, function
        return wrapper


def reseed_numpy(set_state: Callable[[object], None], seed: Callable[[], None]) -> None:
    """Fills the Mersenne Twister directly: `seed()` runs far more code to the same effect."""
    try:
        set_state(("MT19937", memoryview(os.urandom(624 * 4)).cast("I"), 624))
    except (TypeError, ValueError):
        seed()


class AfterImport:
    """Stands in for a module's loader until the module has run, then calls back."""

    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self.loader = loader
        self.callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.callback(module)


class EagerWriter(io.BufferedWriter):
    """Holds nothing back, so output keeps its order with that of subprocesses and C code.

    The raw file of `python -u` would drop the rest of a write that a signal cuts short.
    """

    def write(self, data: Any) -> int:
        count = super().write(data)
        self.flush()
        return count


def open_output(descriptor: int, name: str) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    raw.name = f"<{name}>"
    errors = "surrogateescape" if descriptor == 1 else "backslashreplace"
    stream = io.TextIOWrapper(EagerWriter(raw), "utf-8", errors, write_through=True)
    stream.mode = "w"  # type: ignore[misc]
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)
    return stream


def open_input(path: bytes | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    if descriptor != 0:
        os.dup2(descriptor, 0)
        os.close(descriptor)
    os.set_inheritable(0, True)
    stream = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)  # noqa: SIM115
    sys.stdin = sys.__stdin__ = stream  # type: ignore[misc]


def report(error: BaseException) -> int:
    """Prints what Python would for an uncaught exception, and returns the exit status."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        with suppress(BaseException):
            print(error.code, file=sys.stderr)
        return 1
    with suppress(BaseException):  # The code may have broken sys.stderr, or the exception itself.
        summary = traceback.TracebackException(type(error), error, error.__traceback__)
        pending = [summary]
        while pending:
            link = pending.pop()
            link.stack[:] = [frame for frame in link.stack if frame.filename != __file__]
            pending += filter(None, [link.__cause__, link.__context__])
            pending += getattr(link, "exceptions", None) or []
        sys.stderr.write("".join(summary.format()))
    return 1


class Driver:
    def __init__(self) -> None:
        os.set_inheritable(CHANNEL, False)
        self.channel = _socket.socket(fileno=CHANNEL)
        self.channel.setblocking(True)
        self.received = bytearray()
        self.pid = os.getpid()
        self.seeds = Seeds()
        self.count = 0
        self.running = False  # Whether a signal may act at once.
        self.signalled = False  # Whether one has come since orders were last looked for.
        self.handler = self.on_signal
        self.stdout = open_output(1, "stdout")
        self.stderr = open_output(2, "stderr")
        self.own_module = sys.modules["__main__"]
        main = sys.modules["__main__"] = ModuleType("__main__")
        self.variables = vars(main)
        self.variables["__builtins__"] = sys.modules["builtins"]
        sys.argv = [""]
        sys.path[:] = ["", *(path for path in sys.path if path != os.path.dirname(__file__))]
        sys.meta_path.insert(0, self.seeds)
        signal.signal(SIGINT, self.handler)
        signal.signal(signal.SIGURG, self.handler)
        os.register_at_fork(after_in_child=self.become_copy)

    def serve(self) -> None:
        self.channel.sendall(b"ready\n")
        directory_errno = None
        has_input = False
        while True:
            order = self.next_order()
            if order is None:
                data = self.channel.recv(16384)
                if not data:
                    return
                self.received += data
                continue
            verb, payload = order
            if verb == b"eval":
                if directory_errno is None:
                    answer = b"done %d\n" % self.evaluate(payload)
                else:
                    answer, directory_errno = b"nodir %d\n" % directory_errno, None
                if has_input:
                    has_input = False
                    open_input(os.devnull)
                self.channel.sendall(answer)
            elif verb == b"reseed":
                self.reseed()
            elif verb == b"setenv":
                name, _, value = payload.partition(b"=")
                os.environb[name] = value
            elif verb == b"unsetenv":
                os.environb.pop(payload, None)
            elif verb == b"chdir":
                try:
                    os.chdir(payload)
                except OSError as error:
                    directory_errno = error.errno
            elif verb == b"stdin":
                has_input = True
                open_input(payload)
                self.channel.sendall(b"opened\n")
            # An `interrupt` that gets here came too late for its eval.

    def next_order(self) -> tuple[bytes, bytes] | None:
        received = self.received
        start = received.find(b"\n") + 1
        if start:
            verb, length = bytes(received[:start]).split()
            end = start + int(length)
            if len(received) >= end:
                payload = bytes(received[start:end])
                del received[:end]
                return verb, payload
        return None

    def reseed(self) -> None:
        # This moves every object to the oldest generation without visiting it. The fork's frequent
        # young collections then leave alone the pages that it shares with its siblings.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        self.seeds.reseed()
        self.channel.sendall(b"reseeded\n")

    def evaluate(self, source: bytes) -> int:
        """Runs one piece of code. No signal raises in this frame; see `on_signal`."""
        self.count += 1
        name = f"<eval {self.count}>"
        lines = [line.decode("utf-8", "replace") + "\n" for line in source.splitlines()]
        linecache.cache[name] = (len(source), None, lines, name)
        failure = None
        self.running = True
        try:
            self.run(source, name, len(lines) == 1)
        except BaseException as error:  # noqa: BLE001
            failure = error
        self.running = False
        is_copy = os.getpid() != self.pid
        if not is_copy and get_handler(SIGINT) is not self.handler:
            signal.signal(SIGINT, self.handler)
        status = 0 if failure is None else report(failure)
        if failure is not None or not self.streams_are_intact():
            self.settle_streams()
        del failure  # Its traceback holds this frame, and with it the code's own frames.
        if is_copy:
            os._exit(status)
        if b"def" not in source and b"lambda" not in source:  # No later traceback can lead here.
            linecache.cache.pop(name, None)
        return status

    def run(self, source: bytes, name: str, one_line: bool) -> None:
        if self.signalled or self.received:  # An interrupt may have overtaken the code.
            self.signalled = True
            self.attend(False)
        expression = None
        if one_line:
            try:  # `suppress` would be three more calls on the path of every eval.
                expression = compile(source, name, "eval", dont_inherit=True)
            except SyntaxError:
                pass
        if expression is None:
            tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
            assert isinstance(tree, ast.Module)
            if tree.body and isinstance(last := tree.body[-1], ast.Expr):
                del tree.body[-1]
                expression = compile(ast.Expression(last.value), name, "eval", dont_inherit=True)
            exec(compile(tree, name, "exec", dont_inherit=True), self.variables)  # noqa: S102
        if expression is not None and (value := eval(expression, self.variables)) is not None:
            sys.stdout.write(repr(value) + "\n")

    def streams_are_intact(self) -> bool:
        ours = sys.stdout is self.stdout and sys.stderr is self.stderr
        try:
            return ours and not (self.stdout.closed or self.stderr.closed)
        except ValueError:  # Detached.
            return False

    def settle_streams(self) -> None:
        """Flushes streams that the code put in place of ours, and reopens those that it closed."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(Exception):
            if sys.stdin.closed:  # As `exit()` leaves it.
                open_input(os.devnull)
        with suppress(Exception):
            if sys.stdout.closed:
                self.stdout = open_output(1, "stdout")
            if sys.stderr.closed:
                self.stderr = open_output(2, "stderr")

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self.signalled = True
        while frame is not None and frame.f_code is Driver.on_signal.__code__:
            frame = frame.f_back
        # Raising anywhere below `evaluate` lands in its `try`; raising in it might not.
        if self.running and frame is not None and frame.f_code is not Driver.evaluate.__code__:
            self.attend(number == SIGINT)

    def attend(self, interrupt: bool) -> None:
        """Carries out the orders that came while code was running."""
        while self.signalled and os.getpid() == self.pid:
            self.running = self.signalled = False
            try:
                with suppress(BlockingIOError):
                    self.received += self.channel.recv(16384, _socket.MSG_DONTWAIT)
                for verb, _ in iter(self.next_order, None):
                    if verb == b"reseed":
                        self.reseed()
                    elif verb == b"interrupt" and get_handler(SIGINT) is self.handler:
                        # The SIGINT itself may be gone: system(3) ignores it while it waits.
                        interrupt = True
            finally:
                self.running = True
        if interrupt:
            raise KeyboardInterrupt

    def become_copy(self) -> None:
        """Makes the child of an `os.fork` an ordinary Python process."""
        self.running = False
        self.channel.close()
        if get_handler(SIGINT) is self.handler:
            signal.signal(SIGINT, signal.default_int_handler)


if __name__ == "__main__":
    Driver().serve()
