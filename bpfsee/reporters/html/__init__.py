"""One self-contained page. Its policy lets it load nothing, and run only its own scripts."""

import base64
import hashlib
import html
from collections.abc import Iterable
from importlib import resources

import msgspec

from bpfsee.quoting import safe
from bpfsee.reporters import document as doc
from bpfsee.reporters.html.markup import draw, escape
from bpfsee.reporters.layouts import blocks
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.profile import Profile, profile_of
from bpfsee.reporters.text import brief_name, frame_name
from bpfsee.results.common import Frame, Result

_FLAME_GRAPH = """<section id="flame"><h2>Flame graph</h2>
<div class="controls"><select id="measure" aria-label="Measure"></select>
<input id="search" type="search" placeholder="Search functions" aria-label="Search functions">
<button id="reset" type="button">Reset zoom</button><span id="found" role="status"></span></div>
<div id="chart"></div><p id="details" class="dim"></p></section>"""


def render(result: Result, view: doc.View) -> bytes:
    return page(f"bpfsee {result.kind}", blocks(result, view), profile_of(result, view))


def page(title: str, content: Iterable[doc.Block], profile: Profile | None = None) -> bytes:
    verdict, *body = content
    assert isinstance(verdict, doc.Verdict)
    opening = 0
    while opening < len(body) and isinstance(body[opening], doc.Paragraph):
        opening += 1
    styles, scripts = [_asset("page.css")], [_asset("tables.js")]
    flame = licences = ""
    if profile and any(len(sample.stack) > 1 for sample in profile.samples):
        styles.insert(0, _asset("d3-flame-graph.css"))
        scripts += [_asset("d3-flame-graph.js"), _asset("flame.js")]
        data = _flame_data(profile)
        flame = f'{_FLAME_GRAPH}\n<script type="application/json" id="profile">{data}</script>'
        licences = (
            "<footer><details><summary>Licences of d3-flame-graph and D3</summary>"
            f"<pre>{html.escape(_asset('d3-licences.txt'))}</pre></details></footer>"
        )
    hashes = " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {hashes}"
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>{escape(verdict.text)} · {escape(title)}</title>",
        f"<style>{''.join(styles)}</style></head><body>",
        f'<header><p class="brand">{escape(title)}</p>',
        *draw([verdict, *body[:opening]]),
        f"</header><main>{flame}",
        *draw(body[opening:]),
        f"</main>{licences}",
        *(f"<script>{script}</script>" for script in scripts),
        "</body></html>\n",
    ]
    return "\n".join(parts).encode()


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _flame_data(profile: Profile) -> str:
    """Every stack, outermost frame first, as indexes into a list of names."""
    names: Memo[str, int] = Memo(lambda name: len(names))
    indexes = Memo[Frame, int](lambda frame: names[safe(frame_name(frame))])
    stacks = [list(map(indexes.__getitem__, sample.stack[::-1])) for sample in profile.samples]
    data = {
        "names": list(names),
        "brief": {i: brief_name(name) for name, i in names.items() if "<" in name},
        "stacks": stacks,
        "values": [sample.values for sample in profile.samples],
        "measures": [measure._asdict() for measure in profile.measures],
        "first": profile.default,
    }
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")
