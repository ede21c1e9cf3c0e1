"""`prefix-inspect replay`."""

import click

from inspector.cli import completion, options, outputs, reporting, screen
from inspector.config.settings import Settings


@click.command(cls=options.Command, short_help="Open the dashboard on a recording.")
@click.argument("file", shell_complete=completion.files)
@click.option("--model", "--tokenizer", metavar="NAME", help="To show text, if it was recorded without.")
@options.as_json("Print its final state.")
@options.per_request
@screen.theme_option
@options.settings("prices")
def replay(
    file: str, model: str | None, as_json: bool, per_request: str | None, theme: str, prices: str | None
) -> None:
    """Open the dashboard on a recording, made with --record. It needs no model.

    \b
    Examples:
      prefix-inspect replay incident.rec
      prefix-inspect replay incident.rec --json
      prefix-inspect replay incident.rec --per-request requests.jsonl
    """
    from inspector.prompts.encoder import Encoder, TextOptions
    from inspector.report import monitor_json as monitor_json
    from inspector.sources.monitor import Monitor
    from inspector.sources.playback import Playback

    outputs.check_outputs({"--per-request": per_request}, [file])
    monitor = Monitor(Encoder(TextOptions(model)), decodes=model is not None, settings=Settings(prices=prices))
    Playback(monitor, file)
    if model:
        monitor.encoder.load()
    if not (as_json or per_request):
        screen.need_terminal(instead="pass --json or --per-request")
        screen.run(monitor, theme)
        return
    while monitor.pump():
        pass
    if per_request:
        outputs.write_json_lines(per_request, monitor_json.per_request(monitor))
        views = [watched.timeline.live for watched in monitor.replicas]
        if any(view.prompts and not view.source.requests for view in views):
            reporting.warn(["A server's events have no requests, so each line is a chain of blocks that it stored."])
    screen.print_troubles(monitor)
    if as_json:
        screen.print_summary(monitor)
