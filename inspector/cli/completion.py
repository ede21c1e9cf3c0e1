"""`prefix-inspect completion`, and what a shell is offered for arguments."""

from pathlib import Path

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class, get_completion_class

_SHELLS = ("bash", "zsh", "fish")


@add_completion_class
class _Bash(BashComplete):
    """bash splits `sample:week` and `http://host:8000` at their colons, and replaces only what follows the last one."""

    _kept = ""

    def get_completion_args(self) -> tuple[list[str], str]:
        args, incomplete = super().get_completion_args()
        words: list[str] = []
        for word in (*args, incomplete):
            if words and word and (word == ":" or words[-1].endswith(":")):
                words[-1] += word
            else:
                words.append(word)
        self._kept = words[-1][: words[-1].rfind(":") + 1]
        return words[:-1], words[-1]

    def format_completion(self, item: CompletionItem) -> str:
        return super().format_completion(CompletionItem(item.value.removeprefix(self._kept), item.type))


@click.command(short_help="Print the script that completes commands in a shell.")
@click.argument("shell", type=click.Choice(_SHELLS))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and files in your shell.

    \b
    Examples:
      eval "$(prefix-inspect completion bash)"   # or zsh; put it in your rc file
      prefix-inspect completion fish | source
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(ctx.find_root().command, {}, "prefix-inspect", "_PREFIX_INSPECT_COMPLETE").source())


def files(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def folders(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]


def devices(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return [name for name in ("auto", "cpu", "cuda", "mps") if name.startswith(typed)]


def logs(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """A shell cannot be offered both, so samples and agents come only where no file begins like this."""
    from inspector.logs.agents import AGENT, AGENTS
    from inspector.logs.samples import SAMPLE, samples

    known = [SAMPLE + name for name in samples()] + [AGENT + name for name in ("", *AGENTS)]
    names = [name for name in known if typed and name.startswith(typed)]
    if names and not any(Path().glob(f"{typed}*")):
        return list(map(CompletionItem, names))
    return files(ctx, parameter, typed)


def lessons(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    from inspector.lessons.table import LESSONS

    return [CompletionItem(name, help=lesson.title) for name, lesson in LESSONS.items() if name.startswith(typed)]
