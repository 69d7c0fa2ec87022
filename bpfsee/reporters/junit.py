"""JUnit XML, valid against the schemas of both Ant and Jenkins. Each problem is a test case."""

import os
import time
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

from bpfsee.quoting import safe
from bpfsee.reporters.document import View
from bpfsee.reporters.layouts import caveats, verdict_of
from bpfsee.reporters.problems import MOST_LISTED, Problem, as_text, problems_of
from bpfsee.reporters.sources import project_root
from bpfsee.results.common import Result


def render(result: Result, view: View) -> bytes:
    problems, name = (
        problems_of(result, MOST_LISTED if view.stacks else None),
        f"bpfsee.{result.kind}",
    )
    outcomes = Counter(map(_outcome, problems))
    document = ElementTree.Element("testsuites")
    suite = SubElement(
        document,
        "testsuite",
        name=name,
        package="bpfsee",
        id="0",
        timestamp=time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime()),
        hostname=safe(os.uname().nodename) or "localhost",
        tests=str(len(problems) or 1),
        failures=str(outcomes["failure"]),
        errors=str(outcomes["error"]),
        skipped=str(outcomes["skipped"]),
        time=f"{result.wall_ns / 1e9:.3f}",
    )
    SubElement(
        SubElement(suite, "properties"), "property", name="target", value=safe(result.target)
    )
    root, seen = project_root(), Counter[str]()
    for problem in problems:
        title = safe(" at ".join(filter(None, (problem.rule, problem.where(root)))))
        seen[title] += 1  # a CI system shows only one case of each name
        title += f" #{seen[title]}" if seen[title] > 1 else ""
        case = SubElement(suite, "testcase", classname=name, name=title, time="0")
        outcome = SubElement(case, _outcome(problem), message=safe(problem.message))
        if problem.fails:
            outcome.set("type", problem.rule)
            outcome.text = as_text(problem)
    if not problems:
        title = safe(result.target) or result.kind
        SubElement(suite, "testcase", classname=name, name=title, time=suite.attrib["time"])
    SubElement(suite, "system-out").text = safe(verdict_of(result).text)
    SubElement(suite, "system-err").text = "\n".join(map(safe, caveats(result)))
    ElementTree.indent(document)
    return bytes(ElementTree.tostring(document, "utf-8", xml_declaration=True)) + b"\n"


def _outcome(problem: Problem) -> str:
    if not problem.fails:
        return "skipped"
    return "error" if problem.rule == "incomplete" else "failure"
