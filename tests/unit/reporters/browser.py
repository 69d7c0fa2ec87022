"""Drives headless Chromium over its DevTools pipe."""

import base64
import itertools
import json
import os
import signal
import subprocess
import time

FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1280,1000",
    "--remote-debugging-pipe",
]


class Browser:
    def __init__(self, folder):
        on_pipes = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >&2', "sh"]
        self._process = subprocess.Popen(
            [*on_pipes, *FLAGS, f"--user-data-dir={folder}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._numbers, self._pending, self._session, self.events = itertools.count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network", "Page"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            self.events.append(message)
        return message["result"]

    def _receive(self):
        while b"\0" not in self._pending:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has gone"
            self._pending += chunk
        message, _, self._pending = self._pending.partition(b"\0")
        return json.loads(message)

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for(f"location.href == '{path.as_uri()}' && document.readyState == 'complete'")

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, script):
        deadline = time.monotonic() + 30
        while not (value := self.evaluate(script)):
            assert time.monotonic() < deadline, script
            time.sleep(0.02)
        return value

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)"
        )

    def fire(self, selector, event, value=None):
        element = f"document.querySelector({selector!r})"
        if value is not None:
            self.evaluate(f"{element}.value = {value!r}")
        self.evaluate(f"{element}.dispatchEvent(new Event({event!r}))")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def box(self, selector):
        return self.evaluate(
            f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()"
        )

    def hover(self, selector):
        self.evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: 'center'}})")
        box = self.box(selector)
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **middle)
        return middle

    def click(self, selector):
        button = {**self.hover(selector), "button": "left", "clickCount": 1}
        for event in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=event, **button)

    def press(self, *keys):
        for key, event in itertools.product(keys, ("keyDown", "keyUp")):
            code = {"Tab": 9}.get(key, 0)  # the browser itself acts only on the code
            self.call("Input.dispatchKeyEvent", type=event, key=key, windowsVirtualKeyCode=code)

    def visible(self, selector):
        elements = f"[...document.querySelectorAll({selector!r})]"
        return self.evaluate(f"{elements}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def trouble(self):
        """Errors, dialogs, and requests for anything but the page."""
        bad = ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
        return [
            event
            for event in self.events
            if event["method"] in bad
            or not event["params"]
            .get("request", {})
            .get("url", "file:")
            .startswith(("file:", "data:"))
        ]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
