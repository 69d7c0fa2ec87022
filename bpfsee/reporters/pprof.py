"""A gzipped pprof profile, for `go tool pprof` and speedscope."""

import gzip
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from bpfsee.errors import BpfseeError
from bpfsee.quoting import safe
from bpfsee.reporters.document import View
from bpfsee.reporters.layouts import caveats
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.profile import Profile, profile_of
from bpfsee.reporters.text import frame_name
from bpfsee.results.common import Frame, Result
from bpfsee.results.toolchain import ALLOCATORS

# The fields of pprof's profile.proto that are used here: number and type, with [] if repeated.
_MESSAGES = {
    "ValueType": {"type": (1, "int64"), "unit": (2, "int64")},
    "Label": {"key": (1, "int64"), "str": (2, "int64")},
    "Sample": {"location_id": (1, "uint64[]"), "value": (2, "int64[]"), "label": (3, "Label[]")},
    "Mapping": {"id": (1, "uint64"), "filename": (5, "int64"), "has_functions": (7, "bool")},
    "Line": {"function_id": (1, "uint64"), "line": (2, "int64")},
    "Location": {"id": (1, "uint64"), "mapping_id": (2, "uint64"), "line": (4, "Line[]")},
    "Function": {"id": (1, "uint64"), "name": (2, "int64"), "filename": (4, "int64")},
    "Profile": {
        "sample_type": (1, "ValueType[]"),
        "sample": (2, "Sample[]"),
        "mapping": (3, "Mapping[]"),
        "location": (4, "Location[]"),
        "function": (5, "Function[]"),
        "string_table": (6, "string[]"),
        "drop_frames": (7, "int64"),
        "duration_nanos": (10, "int64"),
        "period_type": (11, "ValueType"),
        "period": (12, "int64"),
        "comment": (13, "int64[]"),
        "default_sample_type": (14, "int64"),
    },
}


def _new_message() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, spelled) in fields.items():
            field = message.field.add(name=name, number=number)
            type_name = spelled.removesuffix("[]")
            field.label = field.LABEL_OPTIONAL if type_name == spelled else field.LABEL_REPEATED
            if type_name in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Profile"))()


def render(result: Result, view: View) -> bytes:
    profile = profile_of(result, view)
    assert profile
    try:
        message = _message(result, profile)
    except ValueError as error:
        raise BpfseeError(f"a figure doesn't fit pprof's 64 bits. {error}.") from None
    return gzip.compress(message.SerializeToString(), compresslevel=1, mtime=0)


def _message(result: Result, profile: Profile) -> Any:
    out = _new_message()

    def add_string(text: str) -> int:
        out.string_table.append(safe(text))
        return len(out.string_table) - 1

    def add(table: Any, **fields: Any) -> int:
        table.add(id=len(table) + 1, **fields)
        return len(table)

    def add_location(place: tuple[str, str, int, str]) -> int:
        name, file, line, module = place
        lines = [{"function_id": functions[name, file], "line": line}]
        return add(out.location, mapping_id=mappings[module], line=lines)

    def locate(frame: Frame) -> int:
        return places[frame_name(frame), frame.file or "", frame.line or 0, frame.module or ""]

    strings = Memo(add_string)
    strings[""]  # the format wants it first
    # has_functions keeps pprof from looking for the binary.
    mappings = Memo[str, int](
        lambda name: add(out.mapping, filename=strings[name], has_functions=1)
    )
    functions = Memo[tuple[str, str], int](
        lambda key: add(out.function, name=strings[key[0]], filename=strings[key[1]])
    )
    places, locations = Memo(add_location), Memo(locate)
    mappings[""]  # pprof titles a profile with its first mapping, which could be any library

    for measure in profile.measures:
        out.sample_type.add(type=strings[measure.name], unit=strings[measure.unit])
    out.default_sample_type = out.sample_type[profile.default].type
    out.period_type.CopyFrom(out.sample_type[profile.default])
    out.period = 1
    if result.kind == "leaks":  # else `top` would charge everything to malloc
        out.drop_frames = strings["|".join((*ALLOCATORS, "operator new.*"))]
    out.duration_nanos = result.wall_ns
    out.comment.extend([strings[text] for text in (result.target, *caveats(result)) if text])
    for stack, values, state in profile.samples:
        sample = out.sample.add(location_id=list(map(locations.__getitem__, stack)), value=values)
        if state:
            sample.label.add(key=strings["state"], str=strings[state])
    return out
