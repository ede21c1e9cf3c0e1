"""`prefix-inspect replay`."""

import click

from inspector.cli import completion, screen


@click.command()
@click.argument("file", shell_complete=completion.files)
@click.option("--model", "--tokenizer", metavar="NAME", help="To show text, if it was recorded without.")
@click.option("--json", "as_json", is_flag=True, help="Print its final state.")
@screen.theme_option
def replay(file: str, model: str | None, as_json: bool, theme: str) -> None:
    """Open the dashboard on a recording, made with --record. It needs no model.

    \b
    Examples:
      prefix-inspect replay incident.rec
      prefix-inspect replay incident.rec --json
    """
    from inspector.prompts.encoder import Encoder, TextOptions
    from inspector.sources.fleet import Fleet
    from inspector.sources.playback import Playback

    fleet = Fleet(Encoder(TextOptions(model)), decodes=model is not None)
    Playback(fleet, file)
    if model:
        fleet.encoder.load()
    if as_json:
        while fleet.pump():
            pass
        screen.print_summary(fleet)
    else:
        screen.need_terminal(instead="pass --json")
        screen.run(fleet, theme)
