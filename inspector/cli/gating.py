"""The options of `analyze` that make it a check for CI."""

import math
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from engine.errors import UserError
from inspector.cli import completion, replaying

if TYPE_CHECKING:
    from inspector.report.gates import Report

F = TypeVar("F", bound=Callable[..., Any])
_GATE_FAILED = 1
_TOLERANCE = 0.01
# Two samples of one application's traffic differ in the length of their new text, so this is wider than the rate's.
_UNCACHED_TOLERANCE = 0.25


def _rate_option(name: str, text: str, most: float = 1) -> Callable[[F], F]:
    def parse(_: click.Context, parameter: click.Parameter, given: str | None) -> float | None:
        if given is None:
            return None
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", given.strip())
        # Without its sign, 25 may be meant as a percentage.
        if not found or (rate := float(found[1]) / (100 if found[2] else 1)) > (most if found[2] else 1):
            raise click.BadParameter(f"'{given}' is not a rate. Write it as 0.8 or 80%.", param=parameter)
        return rate

    return click.option(name, metavar="RATE", callback=parse, help=text)


def gate_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        _rate_option("--fail-under", "Exit with 1 below this predicted hit rate: 0.8 or 80%."),
        _rate_option("--fail-under-reported", "Exit with 1 if the server's own counts in the log are below this rate."),
        click.option(
            "--fail-over-cost",
            type=click.FloatRange(0),
            metavar="DOLLARS",
            help="Exit with 1 if the input of 1,000 requests costs more than this.",
        ),
        click.option(
            "--baseline",
            metavar="REPORT.json",
            shell_complete=completion.files,
            help="Exit with 1 if the hit rate is below this report's, or a request has more uncached tokens.",
        ),
        _rate_option("--tolerance", "How far below the baseline's the rate may be.  [default: 1%]"),
        _rate_option("--uncached-tolerance", "How many more uncached tokens are allowed.  [default: 25%]", math.inf),
    ]
    for option in reversed(options):
        command = option(command)
    return command


class Gates(NamedTuple):
    fail_under: float | None = None
    fail_under_reported: float | None = None
    baseline: str | None = None
    tolerance: float | None = None
    uncached_tolerance: float | None = None
    fail_over_cost: float | None = None

    @staticmethod
    def take(given: dict[str, Any]) -> "Gates":
        """Removes its own options from those that a command was given."""
        gates = Gates(*map(given.pop, Gates._fields))
        for name, value in (("--tolerance", gates.tolerance), ("--uncached-tolerance", gates.uncached_tolerance)):
            if value is not None and not gates.baseline:
                raise click.UsageError(f"{name} needs --baseline.")
        return gates

    def load_baseline(self) -> "Report | None":
        from inspector.report import gates

        return gates.load_baseline(self.baseline) if self.baseline else None

    def check(self, summary: dict[str, Any], baseline: "Report | None") -> None:
        """Says how each gate went, and exits if one failed."""
        import msgspec

        from inspector.report import gates

        if summary["hit_rate"] is None:
            raise UserError("A gate needs a hit rate, and this log has neither prompts nor counts of cached tokens.")
        now, outcomes = msgspec.convert(summary, gates.Report), []
        if (baseline or self.fail_under is not None) and self.fail_under_reported is None:
            replaying.warn(gates.disagreement(now, "--baseline" if self.fail_under is None else "--fail-under"))
        if self.fail_under is not None:
            outcomes.append(gates.at_least(now, self.fail_under))
        if self.fail_under_reported is not None:
            outcomes.append(gates.reported_at_least(now, self.fail_under_reported))
        if self.fail_over_cost is not None:
            outcomes.append(gates.costs_at_most(now, self.fail_over_cost))
        if baseline:
            replaying.warn(gates.other_settings(now, baseline))
            tolerance = _TOLERANCE if self.tolerance is None else self.tolerance
            growth = _UNCACHED_TOLERANCE if self.uncached_tolerance is None else self.uncached_tolerance
            outcomes += [
                gates.rate_holds(now, baseline, tolerance),
                *gates.uncached_holds(now, baseline, growth, tolerance),
            ]
        for outcome in outcomes:
            label = (
                click.style("Gate passed: ", fg="green") if outcome.passed else click.style("Gate failed: ", fg="red")
            )
            click.echo(label + "\n".join(outcome.lines), err=True)
        if not all(outcome.passed for outcome in outcomes):
            sys.exit(_GATE_FAILED)
