"""Runs in the guest: drives one tab of Chromium over its DevTools protocol."""

import importlib
import json
import time
import urllib.request
from typing import Any


def find_tab() -> str:
    """Waits for the browser to start, and gives its tab's address."""
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        try:
            with urllib.request.urlopen("http://127.0.0.1:9222/json") as listing:
                for target in json.load(listing):
                    if target["type"] == "page":
                        return str(target["webSocketDebuggerUrl"])
        except OSError:
            pass
        time.sleep(1)
    raise TimeoutError("Chromium did not start")


class Tab:
    def __init__(self) -> None:
        websocket = importlib.import_module("websocket")
        self.socket = websocket.create_connection(find_tab(), suppress_origin=True)
        self.call("Page.enable")

    def call(self, method: str, until: str = "", **params: object) -> Any:
        """Gives the method's result, once the event `until` has come too."""
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        result = None
        while result is None or until:
            message = json.loads(self.socket.recv())
            result = message.get("result", result)
            if failure := message.get("error") or (result or {}).get("errorText"):
                raise RuntimeError(failure)
            if message.get("method") == until:
                until = ""
        return result

    def visit(self, url: str) -> str:
        """Gives the page's text, after its scripts have run."""
        self.call("Page.navigate", until="Page.loadEventFired", url=url)
        found = self.call("Runtime.evaluate", expression="document.body.innerText")
        return str(found["result"]["value"])
