"""Finds the distribution's BCC, which a virtual environment can't see by itself."""

import functools
import glob
import importlib.util
import sys
import warnings
from types import ModuleType

from bpfsee import arch
from bpfsee.errors import BpfseeError
from bpfsee.processes import memory_limit

# By path only: whatever `import bcc` finds may be PyPI's unrelated package of that name.
_PLACES = ("/usr/lib*/python3*/*-packages", "/usr/local/lib*/python3*/*-packages")
_PACKAGES = (
    "python3-bpfcc (Debian, Ubuntu), python3-bcc (Fedora, RHEL, openSUSE) or python-bcc (Arch)"
)


def is_bcc_installed() -> bool:
    return bool(_copies())


def _copies() -> list[str]:
    return [path for place in _PLACES for path in sorted(glob.glob(f"{place}/bcc/libbcc.py"))]


@functools.cache
def load_bcc() -> ModuleType:
    arch.require_support()
    found = _copies()
    if not found:
        raise BpfseeError(f"BCC is not installed. Install {_PACKAGES}.")
    spec = importlib.util.spec_from_file_location(
        "bcc", found[0].replace("libbcc.py", "__init__.py")
    )
    assert spec and spec.loader
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its regular expressions upset newer Pythons
            spec.loader.exec_module(module)
    except (OSError, ImportError, AttributeError) as error:
        del sys.modules["bcc"]
        damaged = f"BCC doesn't load: {error}. Reinstall {_PACKAGES}."
        raise BpfseeError(memory_limit.explanation() or damaged) from None
    return module
