"""What `analyze` and `run` make of an analysis: the report, its files and the gates; and the options for those."""

import math
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from engine.errors import UserError
from inspector.cli import options, outputs, reporting
from inspector.cli.options import GATES, F
from inspector.config.settings import OUTPUT, flag

if TYPE_CHECKING:
    from inspector.analysis.result import Analysis
    from inspector.report.gates import Gates
    from inspector.report.redactor import Redactor

GATE_FAILED = 1
# A file's name, if it was asked for, and what writes it.
Write = tuple[str | None, Callable[[str], None]]


def _rate_option(name: str, help: str, most: float = 1) -> Callable[[F], F]:
    def parse(_: click.Context, parameter: click.Parameter, given: str | None) -> float | None:
        if given is None:
            return None
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", given.strip())
        # Without its sign, 25 may be meant as a percentage.
        if not found or (rate := float(found[1]) / (100 if found[2] else 1)) > (most if found[2] else 1):
            raise click.BadParameter(f"'{given}' is not a rate. Write it as 0.8 or 80%.", param=parameter)
        return rate

    return options.option(GATES, name, metavar="RATE", callback=parse, help=help)


report_options = options.combined(
    (
        options.as_json("Print the report as JSON."),
        options.settings("group_by"),
        options.per_request,
        options.file_option(OUTPUT, "--html", "OUT.html", "Write the report as one self-contained page."),
    )
)
gate_options = options.combined(
    (
        options.option(GATES, "--fail-on-findings", is_flag=True, help="Exit with 1 if there is any finding."),
        options.option(
            GATES,
            "--allow",
            multiple=True,
            metavar="KIND|PLACE",
            help="A finding that is meant, as in compaction, tool_set_changed or system. Can be repeated.",
        ),
        _rate_option(
            "--fail-under", "Exit with 1 if the predicted or the reported hit rate is below this: 0.8 or 80%."
        ),
        _rate_option("--fail-under-reported", "Exit with 1 if the server's own counts in the log are below this rate."),
        options.option(
            GATES,
            "--fail-over-cost",
            type=click.FloatRange(0),
            metavar="DOLLARS",
            help="Exit with 1 if the input of 1,000 requests costs more than this.",
        ),
        options.file_option(
            GATES,
            "--baseline",
            "REPORT.json",
            "Exit with 1 if the hit rate is below this report's, or a request has more uncached tokens.",
        ),
        _rate_option("--tolerance", "How far below the baseline's the rate may be.  [default: 1%]"),
        _rate_option("--uncached-tolerance", "How many more uncached tokens are allowed.  [default: 25%]", math.inf),
        options.option(
            GATES,
            "--strict",
            is_flag=True,
            help="Exit with 2 if any record is skipped. A gate implies it, but for refused calls.",
        ),
    )
)


class Wanted(NamedTuple):
    gates: "Gates"
    as_json: bool
    per_request: str | None
    html: str | None
    redact: bool
    everything: bool
    strict: bool

    @staticmethod
    def of(baseline: str | None, **given: Any) -> "Wanted":
        """Checks the options before the work, which can be long."""
        from inspector.report.gates import Gates, check_allowed, load_baseline

        for tolerance in ("tolerance", "uncached_tolerance"):
            if given[tolerance] is not None and not baseline:
                raise click.UsageError(f"{flag(tolerance)} needs --baseline.")
        if given["allow"] and not given["fail_on_findings"]:
            raise click.UsageError("--allow needs --fail-on-findings.")
        check_allowed(given["allow"])
        of_gates = {name: given.pop(name) for name in Gates._fields if name in given}
        return Wanted(Gates(baseline=load_baseline(baseline) if baseline else None, **of_gates), **given)

    @property
    def files(self) -> dict[str, str | None]:
        return {"--per-request": self.per_request, "--html": self.html}

    @property
    def is_gated(self) -> bool:
        return self.gates != type(self.gates)()

    @property
    def baseline_settings(self) -> dict[str, Any]:
        return self.gates.baseline.settings if self.gates.baseline else {}


def show(analysis: "Analysis", wanted: Wanted, *more_files: Write) -> bool:
    """Writes the files, prints the report, and returns whether the gates passed."""
    from msgspec.structs import replace

    from inspector.logs.notes import skipped_text
    from inspector.report import summary
    from inspector.report.redactor import Redactor

    redactor = Redactor(analysis.encoder, wanted.redact)
    figures = summary.summarize(analysis, redactor) if wanted.as_json or wanted.is_gated else None
    writes: tuple[Write, ...] = (
        *more_files,
        (wanted.per_request, lambda name: outputs.write_json_lines(name, summary.per_request(analysis, redactor))),
        (wanted.html, lambda name: _write_page(name, analysis, redactor, wanted.everything)),
    )
    # The work may have taken long, so a file that cannot be written costs neither the report nor the other files.
    failures = []
    for name, write in writes:
        try:
            if name:
                write(name)
        except UserError as error:
            failures.append(str(error))
    if wanted.as_json:
        reporting.print_json(figures)
    else:
        from inspector.report.sections import sections
        from inspector.report.view import View

        reporting.print_report(sections(View(analysis, redactor, wanted.everything, reporting.terminal_width())))
    reporting.warn(map(redactor.message, analysis.warnings))
    if failures or analysis.failure:
        raise UserError(" ".join(failures) or analysis.failure)
    if skipped := analysis.skipped:
        text = skipped_text([replace(skipped[0], reason=redactor.reason(skipped[0]))], analysis.num_skipped)
        if wanted.strict or (wanted.is_gated and analysis.bad_records):
            raise UserError(f"--strict, or a gate, allows no bad record. {text}")
        # In a terminal, the report has just listed them.
        if wanted.as_json or not sys.stdout.isatty():
            reporting.warn([text])
    if not (figures and wanted.is_gated):
        return True
    results = list(wanted.gates.results(figures))
    reporting.warn(map(redactor.message, wanted.gates.warnings(figures)))
    for passed, lines in results:
        print_gate(passed, lines)
    return all(result.passed for result in results)


def print_gate(passed: bool, lines: list[str]) -> None:
    label = click.style("Gate passed: ", fg="green") if passed else click.style("Gate failed: ", fg="red")
    click.echo(label + "\n".join(lines), err=True)


def _write_page(name: str, analysis: "Analysis", redactor: "Redactor", everything: bool) -> None:
    from inspector.report.page import page
    from inspector.report.prose import headline
    from inspector.report.sections import sections
    from inspector.report.view import View

    text = page(headline(analysis)[0].lower(), sections(View(analysis, redactor, everything)))
    outputs.write(name, [text], private=not redactor.redact)
