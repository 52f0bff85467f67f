"""A sandbox as an agent's tool. It is a plain function, which every framework can wrap."""

from collections.abc import Callable

from forkdfs import Sandbox, TimeoutException

MOST_CHARACTERS = 4000


def python_tool(sandbox: Sandbox) -> Callable[[str], str]:
    def run_python(code: str) -> str:
        """Runs Python in a sandbox and returns its output. Variables last between calls."""
        try:
            execution = sandbox.run_code(code)
        except TimeoutException as error:
            return f"Stopped: {error}"
        last = execution.error.traceback if execution.error else execution.text or ""
        text = "".join([*execution.logs.stdout, *execution.logs.stderr, last])
        if len(text) > MOST_CHARACTERS:
            return f"[{len(text) - MOST_CHARACTERS} characters cut]\n{text[-MOST_CHARACTERS:]}"
        return text

    return run_python
