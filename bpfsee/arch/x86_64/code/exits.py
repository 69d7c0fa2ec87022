"""Where to see a function end: plain probes on its ways out.

A return probe would be cheaper, but it replaces the return address. Backtraces, exceptions from
signal handlers and asynchronous cancellation can't get past that.
"""

from bpfsee.arch.x86_64.code.bodies import Bodies
from bpfsee.arch.x86_64.code.code import Code
from bpfsee.arch.x86_64.code.epilogues import Epilogues
from bpfsee.arch.x86_64.code.flow import Flow
from bpfsee.arch.x86_64.code.site import Site
from bpfsee.binaries.probe_plans import Request

_MOST_CALLEES = 24


class Exits:
    def __init__(self, code: Code, flow: Flow) -> None:
        self._code, self._flow = code, flow
        bodies = Bodies(code, flow)
        self._body, self._epilogues = bodies.of, Epilogues(code, flow, bodies)

    def find(self, request: Request, site: Site) -> tuple[list[Site], bool]:
        """The exits that go with an entry site, and whether they see every return."""
        sites: list[Site] = []
        entry, is_whole = request.address, True
        seen, waiting = {entry}, [entry]
        while waiting:
            function = waiting.pop()
            body = self._body(function)
            is_whole &= not body.escapes
            for ret in body.returns:
                early = self._epilogues.sites_before(body, ret, request, site)
                is_whole &= bool(early)
                sites += early
            fresh = (body.tail_calls | body.likely_tail_calls) - seen
            waiting += fresh
            seen |= fresh
        return list(dict.fromkeys(sites)), is_whole

    def is_self_contained(self, function: int) -> bool:
        """Whether it and its callees run only known code, so that it can't call back."""
        seen, waiting = {function}, [function]
        while waiting:
            start = waiting.pop()
            body = self._body(start)
            never_returns = not (body.returns or body.tail_calls or body.escapes)
            if never_returns and start != function:
                continue  # abort and its kin
            if never_returns or body.escapes or len(seen) > _MOST_CALLEES:
                return False
            callees = [self._code.targets(call) for call in body.calls]
            if not all(callees):
                return False
            fresh = body.tail_calls.union(*filter(None, callees)) - seen
            seen |= fresh
            waiting += fresh
        return True
