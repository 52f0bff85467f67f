"""Sandboxes that fork: a client of a mounted forkd tree, with E2B's interface."""

from .commands import Commands, ProcessInfo
from .entries import EntryInfo, FileType, WriteEntry, WriteInfo
from .errors import (
    FileNotFoundException,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    RateLimitException,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    TemplateException,
    TemplateNotFoundException,
    TimeoutException,
)
from .execution import Execution, ExecutionError, Logs, OutputMessage, Result
from .files import Filesystem
from .handle import CommandExitException, CommandHandle, CommandResult
from .listing import SandboxInfo, SandboxPaginator, SandboxQuery, SandboxState
from .sandbox import Sandbox

__all__ = [
    "CommandExitException",
    "CommandHandle",
    "CommandResult",
    "Commands",
    "EntryInfo",
    "Execution",
    "ExecutionError",
    "FileNotFoundException",
    "FileType",
    "Filesystem",
    "InvalidArgumentException",
    "Logs",
    "NotEnoughSpaceException",
    "NotFoundException",
    "OutputMessage",
    "ProcessInfo",
    "RateLimitException",
    "Result",
    "Sandbox",
    "SandboxException",
    "SandboxInfo",
    "SandboxNotFoundException",
    "SandboxNotRunningException",
    "SandboxPaginator",
    "SandboxQuery",
    "SandboxState",
    "TemplateException",
    "TemplateNotFoundException",
    "TimeoutException",
    "WriteEntry",
    "WriteInfo",
]
