"""Results to JSON and back. Reading checks every field's type."""

import codecs
import dataclasses
import functools
import importlib
import re
from typing import Any

import msgspec

from bpfsee.errors import BpfseeError
from bpfsee.results.common import Frame, Gap, Result
from bpfsee.results.garbage import no_collections
from bpfsee.results.kinds import KINDS

SCHEMA = 1

_SAVED_FRAME_FIELDS = ("function", "file", "line", "module", "offset", "inlined")
_SCALARS = {int, float, bool, type(None)}
# JSON allows the C1 controls unescaped, but a terminal obeys them.
_C1_CONTROL = re.compile(rb"\xc2[\x80-\x9f]")
# Python's integers have no limit, but the floats that they become in a report do.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_ABSURD_NUMBER = re.compile(rb"[:,\[]\s*-?\d{100}")
_PIECE_BYTES = 1 << 16
_NEXT_OBJECT = re.compile(rb"\}\r?\n(?=\{)")


class _EncodedFrames(dict[Frame, msgspec.Raw]):
    """Encodes each distinct frame once."""

    def __missing__(self, frame: Frame) -> msgspec.Raw:
        fields = {name: _saved(getattr(frame, name), self) for name in _SAVED_FRAME_FIELDS}
        encoded = self[frame] = msgspec.Raw(msgspec.json.encode(fields))
        return encoded


def encode(result: Result) -> bytes:
    """One line of JSON, with its newline."""
    return encode_as(result.kind, result)


def encode_as(kind: str, dataclass: object) -> bytes:
    document = {"schema": SCHEMA, "kind": kind, **_saved(dataclass, _EncodedFrames())}
    line = msgspec.json.Encoder().encode_lines([document])
    if not line.isascii():
        line = _C1_CONTROL.sub(lambda match: b"\\u00%02x" % match[0][1], line)
    return line


def _saved(value: Any, frames: _EncodedFrames) -> Any:
    """The value as it is saved. Bytes that aren't UTF-8 read `\\xff`, as JSON can't hold them."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="backslashreplace")
    if isinstance(value, (list, tuple)):
        if value and isinstance(value[0], Frame):
            return list(map(frames.__getitem__, value))
        return [item if type(item) in _SCALARS else _saved(item, frames) for item in value]
    if isinstance(value, dict):
        return {_saved(key, frames): _saved(item, frames) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return {
            name: item if type(item := getattr(value, name)) in _SCALARS else _saved(item, frames)
            for name in _field_names(value.__class__)
        }
    return value


@functools.cache
def _field_names(dataclass: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(dataclass)]


@no_collections()
def decode(data: bytes, source: str = "the input") -> Result:
    """Reads a saved result. Of the lines that `-i` writes it takes the last whole one, which has
    everything up to then."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if not data or data.isspace():
        raise BpfseeError(f"{source} is empty. `-o FILE.json` saves a result.")
    if _has_absurd_number(data):
        raise BpfseeError(f"{source} is not a valid bpfsee result: a number has over 99 digits.")
    try:
        return _decode_last_line(data, source)
    except msgspec.ValidationError as error:
        raise BpfseeError(f"{source} is not a valid bpfsee result: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise BpfseeError(f"{source} is cut off: its JSON ends in mid-air.") from None
        raise BpfseeError(
            f"{source} is not JSON in UTF-8 ({error}). `-o FILE.json` saves a result."
        ) from None


def _decode_last_line(data: bytes, source: str) -> Result:
    starts = [0, *(match.end() for match in _NEXT_OBJECT.finditer(data))]
    try:
        return _decode_object(memoryview(data)[starts[-1] :], source)
    except (msgspec.DecodeError, UnicodeDecodeError):
        if len(starts) == 1 or data.endswith(b"\n"):  # only a line without its end was cut
            raise
    result = _decode_object(memoryview(data)[starts[-2] : starts[-1]], source)
    result.complete = False
    advice = "This is the update before it, so the rest of the run is missing."
    result.gaps.append(Gap(f"the last line of {source} is cut off", 1, advice, incomplete=True))
    return result


def _has_absurd_number(data: bytes) -> bool:
    """The exact search is slow, so a quick one goes first, in pieces that spare it a copy."""
    pieces = (data[at : at + _PIECE_BYTES + 100] for at in range(0, len(data), _PIECE_BYTES))
    is_suspect = any(b"0" * 100 in piece.translate(_DIGITS_AS_ZEROS) for piece in pieces)
    return is_suspect and bool(_ABSURD_NUMBER.search(data))


def _decode_object(data: memoryview, source: str) -> Result:
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    schema, kind = (msgspec.json.decode(fields.get(name, b"null")) for name in ("schema", "kind"))
    if type(schema) is not int or not isinstance(kind, str):
        raise BpfseeError(f'{source} is not a bpfsee result: it needs a "schema" and a "kind".')
    if schema != SCHEMA:
        advice = " Upgrade bpfsee to read it." if schema > SCHEMA else ""
        raise BpfseeError(
            f"{source} has schema {schema}, and this bpfsee reads schema {SCHEMA}.{advice}"
        )
    if kind == "diff":
        raise BpfseeError(f"{source} holds a diff. Run `bpfsee diff` on the two results again.")
    if kind not in KINDS:
        raise BpfseeError(
            f"{source} holds a result of kind {kind!r}, and this bpfsee reads "
            f"{', '.join(KINDS)}. A newer bpfsee may know it."
        )
    # Their defaults would pass a damaged file off as a clean run.
    for name in ("wall_ns", "complete", *KINDS[kind].required):
        if name not in fields:
            raise BpfseeError(f'{source} is not a whole {kind} result: it lacks "{name}".')
    module = importlib.import_module(f"bpfsee.results.{kind}")
    result: Result = msgspec.json.decode(data, type=getattr(module, KINDS[kind].class_name))
    return result
