"""Reading the saved results that `report` and `diff` are given."""

import gc
import os

from bpfsee.errors import BpfseeError
from bpfsee.processes.privileges import as_caller
from bpfsee.quoting import safe
from bpfsee.results.codec import decode
from bpfsee.results.common import Result

MAX_BYTES = 2 << 30


def read_result(path: str) -> Result:
    name = "stdin" if path == "-" else safe(path)
    try:
        with as_caller(), open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            length = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = file.peek()
            # With a NUL it is no JSON, however long it goes on.
            if length <= MAX_BYTES and b"\0" not in data:
                data = file.read(length or MAX_BYTES + 1)
    except OSError as error:
        raise BpfseeError(f"can't read {name}: {error.strerror}.") from None
    if max(length, len(data)) > MAX_BYTES:
        raise BpfseeError(f"{name} is over the limit of {MAX_BYTES >> 30} GiB for a result.")
    gc.disable()  # the command is short, and would spend half its time searching a large result
    return decode(data, name)
