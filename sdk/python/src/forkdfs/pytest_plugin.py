"""The fixture `forkd_sandbox`. pytest loads this by itself wherever forkdfs is installed."""

from collections.abc import Iterator
from typing import Any

import pytest

from .sandbox import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "the snapshot that forkd_sandbox forks (default: FORKD_TEMPLATE, or py311)"
    parser.getgroup("forkd").addoption("--forkd-template", metavar="TAG", help=about)
    parser.addini("forkd_template", about)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "forkd(template, **options): arguments of Sandbox.create for forkd_sandbox"
    )


@pytest.fixture(scope="session")
def forkd_template(pytestconfig: pytest.Config) -> str | None:
    """The snapshot to fork. Override it to prepare one for a whole session."""
    tag = pytestconfig.getoption("forkd_template") or pytestconfig.getini("forkd_template")
    return str(tag) if tag else None


@pytest.fixture
def forkd_sandbox(request: pytest.FixtureRequest, forkd_template: str | None) -> Iterator[Sandbox]:
    """A fresh sandbox. It and its forks go when the test ends, even if pytest is killed."""
    options: dict[str, Any] = {"template": forkd_template}
    for marker in reversed(list(request.node.iter_markers("forkd"))):
        if len(marker.args) > 1:
            raise TypeError("the forkd marker takes a template, and then keywords only")
        options |= dict(zip(["template"], marker.args)) | marker.kwargs
    with Sandbox.create(**options, leased=True) as sandbox:
        yield sandbox
