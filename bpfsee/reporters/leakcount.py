"""A line for every unfreed block, then the total: for scripts written for older tools."""

from bpfsee.reporters.document import View
from bpfsee.results.leaks import LeaksResult


def render(result: LeaksResult, view: View) -> bytes:
    blocks = [b"LEAK\t%d\n" % size * count for site in result.sites for size, count in site.sizes]
    unfreed = result.totals.unfreed
    return b"".join([*blocks, b"TOTAL\t%d\t%d\n" % (unfreed.blocks, unfreed.bytes)])
