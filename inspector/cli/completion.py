"""`prefix-inspect completion`, and what a shell is offered for arguments."""

import click
from click.shell_completion import CompletionItem, get_completion_class

_SHELLS = ("bash", "zsh", "fish")


@click.command()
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


def lessons(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    from inspector.lessons.table import LESSONS

    return [CompletionItem(name, help=lesson.title) for name, lesson in LESSONS.items() if name.startswith(typed)]
