"""Where the C sources are: inside the package once installed, beside it in a checkout."""

from pathlib import Path
from typing import Literal


def source_dir(name: Literal["bpf", "shim"]) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / name
    return installed if installed.is_dir() else package.parent / name
