"""Options that several commands share."""

import click

from engine.config import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL, DTYPES

POSITIVE = click.IntRange(1, 2**31)

model = click.option("--model", metavar="NAME", help=f"A hub name or a folder.  [default: {DEFAULT_MODEL}]")
chat_template = click.option("--chat-template", metavar="FILE", help="A Jinja template to use in place of the model's.")
block_size = click.option(
    "--block-size", type=POSITIVE, metavar="N", help=f"Tokens in a block.  [default: {DEFAULT_BLOCK_SIZE}]"
)
device = click.option(
    "--device",
    default="auto",
    metavar="DEVICE",
    help="auto (CUDA, then MPS, then the CPU), cuda, cuda:N, mps or cpu.",
)
dtype = click.option(
    "--dtype",
    type=click.Choice(DTYPES),
    default="auto",
    help="auto is bfloat16 on CUDA and float32 elsewhere.",
)
