"""The line that must be seen even when the report goes to a file."""

from typing import TYPE_CHECKING

from bpfsee.reporters.messages import tell
from bpfsee.reporters.options import OutputOptions

if TYPE_CHECKING:
    from bpfsee.results.common import Result


def repeat_verdict(result: "Result", output: OutputOptions) -> None:
    """It has the seed, or says that nothing was injected, or that clean runs differ."""
    if output.path in (None, "/dev/stderr"):
        return
    from bpfsee.reporters.document import Verdict, View
    from bpfsee.reporters.layouts import blocks

    verdict = next(blocks(result, View()))
    assert isinstance(verdict, Verdict)
    tell(verdict.text)
