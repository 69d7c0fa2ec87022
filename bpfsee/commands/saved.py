"""Reading the saved results that `report` and `diff` are given."""

import contextlib
import gc
import os

import click

from bpfsee.errors import BpfseeError, UsageError
from bpfsee.reporters.text import safe
from bpfsee.results.codec import decode
from bpfsee.results.common import Result
from bpfsee.targets.privileges import as_caller

MAX_BYTES = 2 << 30
_FIRST_LOOK = 4096


def read_result(path: str) -> Result:
    name = "stdin" if path == "-" else safe(path)
    too_large = BpfseeError(f"{name} is over the limit of {MAX_BYTES >> 30} GiB for a result.")
    try:
        with as_caller(), click.open_file(path, "rb") as file:
            if path != "-" and os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise too_large
            data = file.read(_FIRST_LOOK)
            if b"\0" not in data:  # else it is no JSON, however long it goes on
                data += file.read(MAX_BYTES)
    except OSError as error:
        raise BpfseeError(f"can't read {name}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    gc.disable()  # the command is short, and would spend half its time searching a large result
    return decode(data, name)


def refuse_overwriting(output: str | None, *inputs: str) -> None:
    for path in inputs:
        with contextlib.suppress(OSError):
            if output and os.path.isfile(path) and os.path.samefile(output, path):
                raise UsageError(
                    f"-o would overwrite the result in {safe(path)}. Name another file."
                )
