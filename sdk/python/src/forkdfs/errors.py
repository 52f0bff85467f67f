"""The exceptions. Each has the name and the bases of E2B's."""


class SandboxException(Exception):
    """Any failure. Where the tree refused a call, `__cause__` is the `OSError`."""


class InvalidArgumentException(SandboxException):
    """The call cannot work as it was made."""


class TimeoutException(SandboxException):
    """A command or code ran out of time."""


class SandboxNotRunningException(TimeoutException):
    """The sandbox failed, was restored or was removed under a call."""


class NotFoundException(SandboxException):
    """There is no such sandbox, file or command."""


class FileNotFoundException(NotFoundException):
    """The guest has no such file."""


class SandboxNotFoundException(NotFoundException):
    """The tree has no such sandbox."""


class SandboxGoneException(SandboxNotFoundException, SandboxNotRunningException):
    """The sandbox did exist. E2B raises one base or the other, depending on the call."""


class NotEnoughSpaceException(SandboxException):
    """The guest's disk or the host's store is full."""


class RateLimitException(SandboxException):
    """The host, or your share of it, has no room for another sandbox or job."""


class TemplateException(SandboxException):
    """A snapshot cannot be used."""


class TemplateNotFoundException(TemplateException):
    """The tree has no such snapshot."""
