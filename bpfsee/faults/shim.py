"""Where the fault library is."""

from pathlib import Path

from bpfsee.native.build import FAULT_LIBRARY
from bpfsee.native.paths import built_path

RUN_NAME = "libbpfsee_run.so"  # of the copy that a run loads; see shim/start.c


def shim_path() -> Path:
    return built_path(FAULT_LIBRARY)
