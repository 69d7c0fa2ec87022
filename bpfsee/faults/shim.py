"""Finds the preload library, and rebuilds it when its source has changed."""

import functools
import os
from pathlib import Path

from bpfsee.errors import BpfseeError
from bpfsee.faults import build
from bpfsee.sources import source_dir

RUN_NAME = "libbpfsee_run.so"  # of the copy that a run loads; see shim/start.c


@functools.cache
def shim_path() -> Path:
    sources = source_dir("shim")
    library = sources / build.LIBRARY_NAME
    if not os.access(sources, os.W_OK) and not build.is_current(library, sources):
        from bpfsee.binaries import cache

        folder = Path(cache.location() + "-shim")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        library = folder / build.LIBRARY_NAME
    if not build.is_current(library, sources):
        try:
            build.build(library, sources)
        except build.BuildError as error:
            raise BpfseeError(
                f"can't build the fault shim, which needs gcc and libc's headers:\n{error}"
            ) from None
    return library
