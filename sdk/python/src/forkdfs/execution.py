"""What `run_code` gives."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

TEXT_FORMATS = ("text", "html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "javascript")


@dataclass
class OutputMessage:
    line: str
    timestamp: int
    """When it reached the host, in nanoseconds since 1970."""
    error: bool = False

    def __str__(self) -> str:
        return self.line


@dataclass
class ExecutionError:
    name: str
    value: str
    traceback: str

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass
class Logs:
    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(repr=False)
class Result:
    """A value or a figure, in each form that it has. `png`, `jpeg` and `pdf` are in base64.

    All of it is the guest's text: treat `html`, `svg` and `javascript` as untrusted.
    """

    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    svg: str | None = None
    png: str | None = None
    jpeg: str | None = None
    pdf: str | None = None
    latex: str | None = None
    json: Any = None
    javascript: str | None = None
    data: None = None
    chart: None = None
    is_main_result: bool = False
    """Whether this is the value of the code's last expression."""
    extra: dict[str, Any] | None = None

    def formats(self) -> Iterable[str]:
        present = [name for name in (*TEXT_FORMATS, "json") if getattr(self, name) is not None]
        return present + list(self.extra or ())

    def __getitem__(self, name: str) -> Any:
        return self.extra[name] if self.extra and name in self.extra else getattr(self, name)

    def __repr__(self) -> str:
        return f"Result({self.text or ', '.join(self.formats())})"

    def _repr_png_(self) -> str | None:
        return self.png

    def _repr_jpeg_(self) -> str | None:
        return self.jpeg


@dataclass
class Execution:
    results: list[Result] = field(default_factory=list)
    logs: Logs = field(default_factory=Logs)
    error: ExecutionError | None = None
    execution_count: int | None = None

    @property
    def text(self) -> str | None:
        """The text of the last expression's value."""
        return next((result.text for result in self.results if result.is_main_result), None)

    def to_json(self) -> str:
        results = [{name: result[name] for name in result.formats()} for result in self.results]
        error = self.error.to_json() if self.error else None
        return json.dumps({"results": results, "logs": self.logs.to_json(), "error": error})
