"""Folded stacks, for flamegraph.pl and speedscope."""

from collections import Counter

from bpfsee.quoting import safe
from bpfsee.reporters.document import View
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.profile import profile_of
from bpfsee.reporters.text import frame_name
from bpfsee.results.common import Frame, Result


def render(result: Result, view: View) -> bytes:
    profile = profile_of(result, view)
    assert profile
    names = Memo[Frame, str](lambda frame: safe(frame_name(frame)).replace(";", ":"))
    weights = Counter[str]()
    for sample in profile.samples:
        if weight := sample.values[profile.default]:
            weights[";".join(map(names.__getitem__, sample.stack[::-1]))] += weight
    return "".join([f"{stack} {weights[stack]}\n" for stack in sorted(weights)]).encode()
