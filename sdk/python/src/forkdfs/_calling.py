"""The calling conventions that come with E2B's interface."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from . import _tree
from ._place import Place
from .errors import InvalidArgumentException, SandboxNotFoundException

P = ParamSpec("P")
R = TypeVar("R")

# These say how to reach E2B's service, so they have no effect here.
CONNECTION_OPTIONS = frozenset(
    {"api_headers", "api_key", "api_url", "debug", "domain", "headers", "http_version"}
    | {"proxy", "request_timeout", "retries", "sandbox_url", "validate_api_key"}
)


def check_options(opts: Mapping[str, object]) -> None:
    if unknown := opts.keys() - CONNECTION_OPTIONS:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def refuse(**arguments: object) -> None:
    """To ignore these would give the caller something other than what they asked for."""
    for name, value in arguments.items():
        if value:
            raise InvalidArgumentException(f"forkd does not support this value of {name}")


class also_by_id(Generic[P, R]):
    """Lets `sandbox.method(...)` be called as `Sandbox.method(sandbox_id, ..., root=None)` too."""

    def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None:
        self._method = method

    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., R]: ...

    @overload
    def __get__(self, instance: object, owner: type) -> Callable[P, R]: ...

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if instance is not None:
            bound: Callable[..., R] = self._method.__get__(instance, owner)
            return bound

        @wraps(self._method)
        def by_id(sandbox_id: str, *args: Any, root: _tree.Root = None, **opts: Any) -> object:
            try:
                place = Place.find(_tree.find_root(root), sandbox_id)
            except SandboxNotFoundException:
                if self._method.__name__ == "kill":
                    return False
                raise
            return self._method(owner(place), *args, **opts)

        return by_id
