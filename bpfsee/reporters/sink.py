"""Delivers a run's results: the updates of `-i` and `--listen`, and the final report."""

import contextlib
import os
from typing import TYPE_CHECKING

from bpfsee.errors import BpfseeError, UsageError
from bpfsee.processes.privileges import as_caller
from bpfsee.quoting import safe
from bpfsee.reporters import formats
from bpfsee.reporters.destination import File, Stream, open_destination
from bpfsee.reporters.layouts import caveats
from bpfsee.reporters.messages import tell
from bpfsee.results.codec import encode
from bpfsee.results.common import Result

if TYPE_CHECKING:
    from bpfsee.reporters.options import OutputOptions
    from bpfsee.reporters.prometheus import Exporter
    from bpfsee.reporters.screen import Screen
    from bpfsee.reporters.server import MetricsServer

LISTEN_INTERVAL = 1.0
_FORMATS_WITHOUT_GAPS = ("csv", "folded", "pprof", "leakcount", "sctracer")


class ReaderGoneError(BpfseeError):
    status = 141  # as if by SIGPIPE


class Sink:
    """A context manager. Making one refuses whatever would fail after tracing."""

    def __init__(self, options: "OutputOptions", launched: bool) -> None:
        self._options = options
        self._launched = launched
        self._chosen_format = options.format or formats.format_of(options.path or "")
        self._format = self._chosen_format or "table"
        formats.check_fits(self._format, options.kind)
        self._view = options.view(self._format)
        self._screen: Screen | None = None
        self._server: MetricsServer | None = None
        self._exporter: Exporter | None = None
        self._warned = False
        self._json_lines = False
        with contextlib.ExitStack() as cleanup:
            self._out = open_destination(options.path or ("/dev/stderr" if launched else "-"))
            cleanup.callback(self._out.close)
            cleanup.callback(self._close_screen)
            if self._format == "pprof" and self._out.is_terminal:
                raise UsageError("pprof is a binary format. Write it to a file with -o FILE.")
            if options.listen:
                from bpfsee.reporters import server

                self._server = server.MetricsServer(*options.listen)
                cleanup.callback(self._server.close)
            self._cleanup = cleanup.pop_all()
        if options.interval:
            self._start_updates()

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def default_interval(self) -> float | None:
        """The seconds between updates that `--listen` needs, for when `-i` wasn't given."""
        return LISTEN_INTERVAL if self._server else None

    def update(self, result: Result) -> None:
        """Shows the result so far. A failed write doesn't end the run: the last one may work."""
        if self._server:
            self._server.publish(result)
            if not self._options.interval and self._format != "prometheus":
                return
        self._start_updates()
        try:
            if self._screen:
                self._screen.draw(result)
            elif isinstance(self._out, File) or self._format not in ("html", "pprof"):
                self._deliver(result)
        except OSError as error:
            if isinstance(error, BrokenPipeError) and not self._launched:
                raise ReaderGoneError(f"stopped, since nothing reads {self._out.name}.") from None
            if not self._warned:
                self._warned = True
                tell(f"can't write an update to {self._out.name}: {error.strerror}. Tracing on.")

    def write(self, result: Result) -> None:
        """Writes the final report. If that fails, the result is saved elsewhere."""
        self._close_screen()
        if self._server:
            self._server.publish(result)
        try:
            self._deliver(result)
        except BrokenPipeError:
            return  # the reader has had enough, as `head` does
        except OSError as error:
            raise BpfseeError(
                f"can't write the report to {self._out.name}: {error.strerror}. {_rescue(result)}"
            ) from None
        if self._format in _FORMATS_WITHOUT_GAPS:
            for caveat in caveats(result):
                tell(safe(caveat))

    def _start_updates(self) -> None:
        if self._format == "table" and isinstance(self._out, Stream) and self._out.is_terminal:
            from bpfsee.reporters import screen

            fill = self._options.top is None
            self._screen = self._screen or screen.Screen(
                self._out, self._view, fill=fill, shared=self._launched
            )
        elif self._chosen_format in (None, "json"):
            self._json_lines = True

    def _close_screen(self) -> None:
        if self._screen:
            with contextlib.suppress(OSError):  # the terminal may have hung up
                self._screen.close()

    def _deliver(self, result: Result) -> None:
        if self._json_lines:
            self._out.append(encode(result))
            return
        if self._format == "prometheus":
            from bpfsee.reporters import prometheus

            # One for the whole run, or a label could come and go, and a counter fall.
            self._exporter = self._exporter or prometheus.Exporter()
            self._out.write(self._exporter.render(result))
            return
        size = self._out.size()
        width, colour = size.columns if size else None, self._out.has_colour()
        report = formats.render(result, self._format, self._view, width=width, colour=colour)
        # Sets the report off from what the program printed, which may lack its newline.
        apart = self._launched and self._out.is_terminal and self._format == "table"
        self._out.write(b"\n" + report if apart else report)


def _rescue(result: Result) -> str:
    """Saves a result whose report couldn't be written, and says where it went."""
    import tempfile

    data = encode(result)
    for folder in (os.environ.get("TMPDIR") or "/tmp", "/var/tmp", "/dev/shm"):
        with contextlib.suppress(OSError), as_caller():
            fd, path = tempfile.mkstemp(".json", f"bpfsee-{result.kind}-", folder)
            try:
                with open(fd, "wb") as file:
                    file.write(data)
            except OSError:
                os.unlink(path)
                raise
            return f"The result is safe: `bpfsee report {path}` shows it."
    return f"No other place has room either, so here is the result as JSON:\n{data.decode()}"
