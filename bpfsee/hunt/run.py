"""Finds the one fault that breaks a program."""

import resource
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from bpfsee.errors import BpfseeError, UsageError
from bpfsee.faults import layout
from bpfsee.faults.plan import check_engine
from bpfsee.faults.state import Site
from bpfsee.faults.unreached import NothingReachedError, unreached_gaps, with_raw_calls
from bpfsee.hunt.findings import Findings
from bpfsee.hunt.judging import Baseline
from bpfsee.hunt.options import HuntOptions
from bpfsee.hunt.runner import (
    CHECK,
    NO_FAULTS,
    Limits,
    Run,
    Runner,
    StoppedError,
    last_line,
)
from bpfsee.hunt.search import DRIFT, Progress, Search
from bpfsee.hunt.stdin import RecordedInput
from bpfsee.hunt.trials import Trial, in_order, trials_at
from bpfsee.processes.caller import open_descriptors
from bpfsee.processes.launch import Launch
from bpfsee.quoting import safe, shell_line
from bpfsee.results.common import Gap
from bpfsee.results.hunt import HuntResult
from bpfsee.wording import ending

__all__ = ["HuntOptions", "Progress", "hunt"]

_CLEAN_RUNS = 3
_DESCRIPTORS_PER_JOB = 10
_SPARE_SECONDS, _SLOWDOWN = 2.0, 10
_SPARE_OUTPUT_BYTES = 64 << 20
_USE_CHECK = "--check CMD can say what a right result is, and --setup CMD can reset state."


@dataclass
class _Survey:
    baseline: Baseline | None = None
    sites: list[Site] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    engine: str = "preload"
    runs: int = 0
    seconds: float = 0.0  # of the slowest clean run


def hunt(
    command: Launch | Sequence[str],
    options: HuntOptions | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    interrupted: Callable[[], bool] = lambda: False,
) -> HuntResult:
    """Runs the command many times, for real. Each run gets a copy of `Launch.stdin`.

    Once `interrupted` returns true, the hunt ends and gives what it has.
    """
    launch = command if isinstance(command, Launch) else Launch(tuple(command))
    options = options or HuntOptions()
    check_engine(options.engine)
    started, budget = time.monotonic(), options.budget
    result = HuntResult(target=shell_line(launch.argv))

    def should_stop() -> bool:
        spent = budget is not None and time.monotonic() - started > budget
        return spent or interrupted()

    with ExitStack() as cleanup:
        stdin = cleanup.enter_context(RecordedInput())

        def new_runner(options: HuntOptions) -> Runner:
            return cleanup.enter_context(Runner(launch, options, stdin, should_stop))

        runner, survey = new_runner(options), _Survey()
        started = time.monotonic()  # Building the shim on first use is no part of the budget.
        with suppress(StoppedError):
            stdin.record(launch.stdin, runner.waits_for, should_stop)
            _run_clean(runner, launch.argv, options, survey)
            if runner.can_supervise and with_raw_calls(runner.state):
                options = replace(options, engine="ptrace")
                runner, survey = new_runner(options), _Survey(runs=survey.runs)
                _run_clean(runner, launch.argv, options, survey)
        if survey.baseline is None:
            cause = "the hunt was interrupted" if interrupted() else "--budget ran out"
            raise BpfseeError(f"{cause} before one clean run had ended, so nothing was tried.")

        trials = _trials(survey, options)
        jobs = _jobs(options, survey.sites, result, runner.leak_engine)
        runners = [runner, *(new_runner(options) for _ in range(jobs - 1))]
        limits = _limits(survey, options)
        findings = Findings(launch.argv, options, stdin)
        search = Search(runners, options, survey.baseline, limits, trials, findings, on_progress)
        try:
            search.run()
        except StoppedError:
            result.stopped = (
                "interrupt" if interrupted() else "budget" if should_stop() else "drift"
            )
        except (BpfseeError, OSError) as error:  # what was found so far is still worth having
            result.stopped = "interrupt" if interrupted() else "error"
            said = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            survey.gaps.insert(0, Gap(f"the hunt ended early: {said}", 0, "", incomplete=True))
        findings.write_into(result)

    result.exit = survey.baseline.run.exit
    result.runs = survey.runs + search.runs
    result.sites = len({trial.site for trial in trials if trial.site})
    result.sites_untried = search.sites_untried()
    result.tried = search.sites_tried()
    result.engine = survey.engine
    result.mixes = search.mixes_done
    result.timeout_ns = round((limits.seconds or 0) * 1e9)
    result.steady = survey.baseline.steady_status and not survey.baseline.unsteady
    result.gaps = _gaps(result, survey.baseline, search) + survey.gaps
    runner.leak_gaps.add_to(result)
    result.complete = not any(gap.incomplete for gap in result.gaps)
    result.notes += _notes(survey.baseline.run, options) + stdin.notes
    result.wall_ns = round((time.monotonic() - started) * 1e9)
    return result


def _run_clean(runner: Runner, argv: Sequence[str], options: HuntOptions, survey: _Survey) -> None:
    """The sites are the second run's, since the first may find things that no later one does."""
    for number in range(_CLEAN_RUNS):
        run = runner.run(NO_FAULTS, Limits(options.timeout), survey=number < 2)
        _refuse_unfit(run, runner, argv[0], options)
        survey.runs += 1
        survey.seconds = max(survey.seconds, run.seconds)
        if number < 2:
            survey.sites = runner.state.sites()
            survey.engine = "ptrace" if runner.state.totals().supervised_images else "preload"
            survey.gaps = unreached_gaps(runner.state, argv[0], is_hunt=True)
            if dropped := runner.state.totals().sites_dropped:
                cause = f"calls came from sites beyond the first {layout.NUMBERS['MAX_SITES']:,}"
                survey.gaps.append(
                    Gap(cause, dropped, "--process narrows the hunt.", incomplete=True)
                )
        if survey.baseline is None:
            survey.baseline = Baseline(run, argv)
        elif not survey.baseline.agrees_with(run) and not survey.baseline.steady_status:
            endings = f"{ending(survey.baseline.run.exit)}, then {ending(run.exit)}{_said(run)}"
            raise BpfseeError(f"clean runs differ from each other: {endings}.\n{_USE_CHECK}")


def _said(run: Run) -> str:
    return f" ({safe(last_line(run.stderr))})" if run.stderr.strip() else ""


def _refuse_unfit(run: Run, runner: Runner, command: str, options: HuntOptions) -> None:
    if run.overran:
        raise BpfseeError(
            f"with no fault, the command was {run.overran}. It must end by itself within "
            "--timeout; for a server, hunt a script that starts it, uses it and stops it."
        )
    if not runner.state.totals().images:
        raise NothingReachedError(command)
    if mismatch := runner.state.mismatch(options.processes):
        raise UsageError(f"{mismatch.cause}. {mismatch.advice}")
    if run.exit.signal:
        raise BpfseeError(f"with no fault, the command dies of {ending(run.exit)}{_said(run)}.")
    if options.check is not None and run.outputs[CHECK] != "passed":
        raise BpfseeError(
            f"with no fault, --check {options.check!r} {run.outputs[CHECK]}. It gets the "
            "command's stdout as its stdin, and must end with status 0 for a right result."
        )


def _trials(survey: _Survey, options: HuntOptions) -> list[Trial]:
    assert survey.baseline
    trials = [trial for site in in_order(survey.sites) for trial in trials_at(site, options.only)]
    chosen = options.processes.is_selective  # a full disk would hit all
    if options.only != "short" and survey.baseline.run.stdout_bytes and not chosen:
        trials.insert(0, Trial())
    if not trials:
        kind = "read or write that can be shortened" if options.only == "short" else "call to fault"
        where = " in the processes that were chosen" if chosen else ""
        raise BpfseeError(f"nothing to try: the command made no {kind}{where}.")
    return trials


def _jobs(
    options: HuntOptions, sites: Sequence[Site], result: HuntResult, leak_engine: str | None
) -> int:
    writes = any(site.traits & layout.Trait.FOR_WRITING for site in sites)
    reasons = {
        "the probes trace one run at a time": leak_engine == "probes",
        "runs would share the state that --setup resets": options.setup is not None,
        "runs would share the files of --watch": options.watch,
        "runs would share the files that --check may read": options.check is not None and writes,
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    if options.jobs > 1 and reason:
        result.notes.append(f"-j was not used: {reason}.")
        return 1
    spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(open_descriptors())
    jobs = max(min(options.jobs, spare // _DESCRIPTORS_PER_JOB - 1), 1)
    if jobs < options.jobs:
        result.notes.append(f"-j was lowered to {jobs}, as `ulimit -n` allows no more.")
    return jobs


def _limits(survey: _Survey, options: HuntOptions) -> Limits:
    assert survey.baseline
    seconds = options.timeout or _SPARE_SECONDS + _SLOWDOWN * survey.seconds
    written = survey.baseline.run.stdout_bytes + survey.baseline.run.stderr_bytes
    return Limits(seconds, _SPARE_OUTPUT_BYTES + 4 * written)


def _gaps(result: HuntResult, baseline: Baseline, search: Search) -> list[Gap]:
    gaps = []
    if baseline.unsteady:
        parts = ", ".join(sorted(baseline.unsteady)[:5])
        cause = f"clean runs differ from each other in {parts}, so that wasn't compared"
        gaps.append(Gap(cause, 0, _USE_CHECK))
    if result.stopped == "drift":
        gaps.append(Gap(f"{DRIFT}, so the hunt ended", 0, "--setup CMD can reset state."))
    advice = "A longer --budget, or -j, gets further." if result.stopped == "budget" else ""
    if result.sites_untried:
        gaps.append(Gap("sites weren't tried", result.sites_untried, advice))
    if search.full_stdout_untried():
        gaps.append(Gap("a full stdout wasn't tried", 0, ""))
    if search.mixes_done < search.mixes:
        gaps.append(Gap("mixes of short I/O weren't tried", search.mixes - search.mixes_done, ""))
    if unreached := search.sites_unreached():
        advice = "The program takes another path from run to run."
        gaps.append(Gap("sites weren't reached again", unreached, advice))
    return [replace(gap, incomplete=True) for gap in gaps]


def _notes(clean: Run, options: HuntOptions) -> list[str]:
    notes = []
    if clean.exit.code:
        notes.append(f"The clean run ends with {ending(clean.exit)}{_said(clean)}.")
    written = [name for name, content in clean.outputs.items() if not isinstance(content, str)]
    for path in options.watch:
        if not any(name.startswith(path) for name in written):
            notes.append(f"The clean run doesn't write {path}, which --watch names.")
    if not clean.stdout_bytes and not options.watch and options.check is None:
        notes.append("Stdout is empty, so only the status was compared. --watch PATH adds files.")
    return notes
