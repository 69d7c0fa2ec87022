"""JUnit, SARIF and suppressions, several formats in a run, and the verdict on stderr."""

import json
import re
from dataclasses import replace

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from sarif_pydantic import Sarif
from unit.results import made_up

from bpfsee.quoting import safe
from bpfsee.reporters.formats import render
from bpfsee.results.codec import encode
from bpfsee.results.common import Frame, Gap
from bpfsee.results.hunt import Finding, HuntResult
from bpfsee.results.leaks import BadFree, Resource


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder is the project's build folder."""
    for folder in (".git", "src", "build"):
        (tmp_path / folder).mkdir()
    (tmp_path / "src/my app.c").write_text("int main(void) {\n\tchar *p = strdup(name);\n}\n")
    monkeypatch.chdir(tmp_path / "build")
    return tmp_path


@pytest.fixture
def leaky(project):
    stack = (
        Frame("malloc", module="libc.so.6"),
        Frame("strdup", "./string/strdup.c", 42, "libc.so.6"),
        Frame("dup", "/opt/vendor/dup.c", 7, "libvendor.so"),
        Frame("main", f"{project}/src/my app.c", 2, "app"),
    )
    sites = [made_up.leak("lost", 1, 8, stack, pid=pid) for pid in (7, 8)]
    return made_up.leaks_of([*sites, made_up.leak("reachable", 1, 99, stack)])


def cases_of(result):
    (suite,) = JUnitXml.fromstring(render(result, "junit"))
    counted = (suite.tests, suite.failures, suite.errors, suite.skipped)
    suite.update_statistics()
    assert counted == (suite.tests, suite.failures, suite.errors, suite.skipped)
    return {case.name: case.result for case in suite}


def run_of(result):
    Sarif.model_validate_json(render(result, "sarif"))
    return json.loads(render(result, "sarif"))["runs"][0]


def test_junit_names_the_projects_own_line(leaky):
    (failure,) = cases_of(leaky)["lost at main (src/my app.c:2)"]
    assert (type(failure), failure.message) == (Failure, "16 bytes in 2 blocks lost in app")
    assert "> char *p = strdup(name);" in failure.text


def test_sarif_names_the_projects_own_line(leaky, project):
    run = run_of(leaky)
    (result,) = run["results"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/my%20app.c", "uriBaseId": "SRCROOT"},
        "region": {"startLine": 2, "snippet": {"text": "char *p = strdup(name);"}},
    }
    assert run["originalUriBaseIds"]["SRCROOT"]["uri"] == f"{project.as_uri()}/"
    assert len(result["stacks"][0]["frames"]) == 4


def test_a_fingerprint_outlives_moved_lines():
    def fingerprint(*functions, line):
        site = made_up.leak("lost", 1, line, made_up.stack(*functions, line=line))
        return run_of(made_up.leaks_of([site]))["results"][0]["partialFingerprints"]

    assert fingerprint("f", "main", line=1) == fingerprint("f", "main", line=9)
    assert fingerprint("f", "main", line=1) != fingerprint("g", "main", line=1)


def test_a_flood_of_leaks_is_summed_up_past_a_thousand():
    sites = [made_up.leak("lost", 1, 8, made_up.stack(f"f{i}")) for i in range(1005)]
    *listed, last = run_of(made_up.leaks_of(sites))["results"]
    assert (len(listed), last["level"]) == (1000, "error")
    assert last["message"]["text"].startswith("5 more problems")


def test_bad_frees_and_resources_fail_just_where_the_gate_does():
    here = {"count": 1, "stack": made_up.stack("main")}
    result = made_up.leaks_of(
        [],
        bad_frees=[BadFree(kind=kind, **here) for kind in ("mismatched", "double")],
        resources=[Resource(kind=kind, **here) for kind in ("descriptor", "mapping")],
        fail_on=["descriptors"],
    )
    assert [(each["ruleId"], each["level"]) for each in run_of(result)["results"]] == [
        ("double-free", "error"),
        ("descriptor", "error"),
        ("mismatched-free", "note"),
    ]


def test_only_a_checked_run_passes():
    clean = made_up.leaks_of([], target="./app")
    assert cases_of(clean) == {"./app": []}
    assert run_of(clean)["invocations"][0]["executionSuccessful"]
    unscanned = made_up.leaks_of([made_up.leak("unknown", 1, 8, made_up.stack("main"))])
    for result in (
        replace(clean, complete=False, gaps=[Gap("a table was full", 1, "")]),
        unscanned,
    ):
        assert type(cases_of(result)["incomplete"][0]) is Error
        assert not run_of(result)["invocations"][0]["executionSuccessful"]


def test_a_hunts_findings_carry_their_replay_and_an_abort_fails_nothing():
    seen = {"stack": made_up.stack("load"), "replay": ["fault", "--", "./a b"]}
    outcomes = ("abort", "crash", "crash")
    result = HuntResult(findings=[Finding(outcome=outcome, **seen) for outcome in outcomes])
    cases = cases_of(result)
    assert {name: type(outcome) for name, (outcome,) in cases.items()} == {
        "crash at load (src/app.c:10)": Failure,
        "crash at load (src/app.c:10) #2": Failure,
        "abort at load (src/app.c:10)": Skipped,
    }
    assert "bpfsee fault -- './a b'" in cases["crash at load (src/app.c:10)"][0].text
    assert [each["level"] for each in run_of(result)["results"]] == ["error", "error", "note"]


@pytest.mark.parametrize("make", [made_up.leaks, made_up.hunt])
def test_hostile_names_stay_text(make):
    result = make(made_up.HOSTILE + "[click](http://example.com)\ufffe")
    assert any(safe(made_up.HOSTILE) in outcome.text for (outcome,) in cases_of(result).values())
    for each in run_of(result)["results"]:
        assert not re.search(r"(?<!\\)\]\(", each["message"]["text"])


def test_one_run_writes_several_formats_and_says_its_verdict(bpfsee, leaky, project):
    names = ("a.xml", "a.sarif", "a.supp", "a.json", "a.txt")
    outputs = [word for name in names for word in ("-o", name)]
    ran = bpfsee("report", "-", *outputs, input=encode(leaky).decode(), cwd=project)
    assert ran.stderr == "bpfsee: Leaked 16 bytes in 2 blocks; see main (src/my app.c:2)\n"
    starts = [(project / name).read_text()[:4] for name in names]
    assert starts == ["<?xm", '{"$s', "# Kn", '{"sc', "Leak"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [("-o a -o ./a", "twice"), ("--format json --format csv -o a", "its own -o")],
)
def test_outputs_that_would_collide_are_refused(bpfsee, options, cause):
    ran = bpfsee("fault", *options.split(), "--", "true")
    assert (ran.returncode, cause in ran.stderr) == (2, True)


def test_a_failing_diff_says_so(bpfsee, leaky, project):
    (project / "old.json").write_bytes(encode(made_up.leaks_of([])))
    (project / "new.json").write_bytes(encode(leaky))
    words = "diff --fail-above 5 -o d.html -o d.csv old.json new.json".split()  # noqa: SIM905
    ran = bpfsee(*words, cwd=project)
    assert (ran.returncode, ran.stderr.startswith("bpfsee: Failed: ")) == (1, True)
    assert (project / "d.csv").read_text().startswith("trend,")
