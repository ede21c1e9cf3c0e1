"""The `prefix-inspect` command."""

import atexit
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from engine.defaults import VERSION
from engine.errors import UserError
from inspector.cli import streams
from inspector.cli.analyze import analyze
from inspector.cli.attach import attach
from inspector.cli.compare import compare
from inspector.cli.completion import completion
from inspector.cli.demo import demo
from inspector.cli.explain import explain
from inspector.cli.measure import measure
from inspector.cli.proxy import proxy
from inspector.cli.replay import replay
from inspector.cli.run import run
from inspector.cli.serve import serve
from inspector.cli.watch import dashboard_options, watch


class _Unusable(click.ClickException):
    exit_code = 2


class _Group(click.Group):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """The options for running with no command are those of `watch`, whose own help lists them."""
        self.format_commands(ctx, formatter)
        rows = (one.get_help_record(ctx) for one in self.get_params(ctx) if one.name in ("version", "help"))
        with formatter.section("Options"):
            formatter.write_dl(list(filter(None, rows)))

    def main(self, *args: Any, **kwargs: Any) -> Any:
        streams.make_safe()
        return super().main(*args, **kwargs)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and Path(args[0]).is_file():
            ctx.fail(f"Name a command before the file: `analyze {args[0]}` or `watch {args[0]}`.")
        return super().resolve_command(ctx, args)

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        # `--help` is printed here.
        with _exit_codes():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_codes():
            return super().invoke(ctx)


@contextlib.contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        from inspector.runtime.wording import visible

        lines = (str(error), *getattr(error, "__notes__", ()))
        raise _Unusable("\n".join(map(visible, lines))) from error
    # Click would exit with 1 for these, which is a failed gate's code.
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        streams.discard_output()
        if isinstance(error, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise _Unusable(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.") from error
    except MemoryError:
        raise _Unusable("There is not enough memory. Pass a shorter log, or a smaller pool.") from None
    except (click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except Exception:
        import traceback

        traceback.print_exc()
        sys.exit(os.EX_SOFTWARE)


@click.group(cls=_Group, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
@dashboard_options
@click.pass_context
def main(ctx: click.Context, /, **options: Any) -> None:
    """See what an LLM prefix cache keeps, what it hits, and what it misses.

    With no command, opens the dashboard on a real model and plays bundled prompts. It then takes the options of
    `watch`.

    \b
    Examples:
      prefix-inspect
      prefix-inspect watch prompts.jsonl
      prefix-inspect analyze prompts.jsonl
      prefix-inspect analyze sample:clock_first
    """
    if ctx.invoked_subcommand in (None, "analyze", "compare", "explain", "watch"):
        # Modules and a log are millions of objects that are no garbage. The collector would walk them again and again,
        # and once more at the exit. The dashboard sets its own pace when it is up.
        gc.set_threshold(1_000_000, 100)
        atexit.register(gc.freeze)
    if ctx.invoked_subcommand is None:
        ctx.invoke(watch, files=(), **options)
        return
    for name in options:
        if ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"Put --{name.replace('_', '-')} after '{ctx.invoked_subcommand}'.")


for command in (analyze, attach, compare, completion, demo, explain, measure, proxy, replay, run, serve, watch):
    main.add_command(command)
