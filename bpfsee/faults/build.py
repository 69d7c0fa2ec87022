"""Builds the shim. setup.py loads this file too, so it imports only the standard library."""

import os
import shlex
import zlib
from pathlib import Path

LIBRARY_NAME = "libbpfsee_shim.so"

_FLAGS = (
    *("-O2", "-g1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden"),
    *("-fno-builtin", "-fasynchronous-unwind-tables"),
    "-static-libgcc",  # its unwinder, without another library in the program
    "-Wl,-z,now",  # binding on first use needs much stack, and may come in a signal handler
    *("-pthread", "-ldl"),
)


class BuildError(Exception):
    pass


def source_digest(sources: Path) -> str:
    """A checksum will do, and hashlib is slow to load."""
    texts = [repr(_FLAGS).encode(), *(each.read_bytes() for each in sorted(sources.glob("*.[ch]")))]
    return f"sources {zlib.crc32(b''.join(texts)):08x}"


def is_current(library: Path, sources: Path) -> bool:
    try:
        return source_digest(sources).encode() in library.read_bytes()
    except OSError:
        return False


def build(library: Path, sources: Path) -> None:
    """Replaces the library in one step, since other runs may be loading it."""
    import subprocess

    draft = library.with_name(f".{os.urandom(6).hex()}.so")
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    names = sorted(str(source) for source in sources.glob("*.c"))
    digest = f'-DSOURCE_DIGEST="{source_digest(sources)}"'
    try:
        compiled = subprocess.run(
            [*compiler, "-o", draft, digest, *names, *_FLAGS],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if compiled.returncode:
            raise BuildError(compiled.stderr.strip())
        draft.chmod(0o755)
        draft.replace(library)
    except OSError as error:
        raise BuildError(f"{error.filename}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
