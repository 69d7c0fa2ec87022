"""bpfsee's own files. The C sources are inside the package once installed, and else beside it."""

from pathlib import Path
from typing import Literal


def source_dir(name: Literal["bpf", "shim"]) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / name
    return installed if installed.is_dir() else package.parent / name


def is_shim(path: str) -> bool:
    """The fault shim as it is built, or the copy of it that a run loads."""
    return Path(path).name in ("libbpfsee_shim.so", "libbpfsee_run.so")
