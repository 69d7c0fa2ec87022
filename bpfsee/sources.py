"""bpfsee's own files. The C sources are inside the package once installed, and else beside it."""

from pathlib import Path
from typing import Literal

RECORDER_NAME = "libbpfsee_record.so"  # of the copy of a recording library that a run loads


def source_dir(name: Literal["bpf", "shim"]) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / name
    return installed if installed.is_dir() else package.parent / name


def is_shim(path: str) -> bool:
    """Whether it is one of bpfsee's preloaded libraries, as built or as a run's copy."""
    return path.rpartition("/")[2].startswith("libbpfsee_")
