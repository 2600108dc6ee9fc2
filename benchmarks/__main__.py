"""`python -m benchmarks NAME`. Each is a module that returns a `Report`, and a command here."""

from typing import Annotated, Literal

import typer

from kvcluster.cli.main import Json, main

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Rounds = Annotated[int, typer.Option(min=1, help="Timed runs of each contender.")]


@app.callback()
def benchmarks() -> None:
    """Measure kvcluster beside the alternatives. In every ratio, higher is better."""


@app.command()
def transfer(
    size: Annotated[
        str | None, typer.Option(help="Bytes in a request. Default: 256MiB, or 1GiB on a GPU.")
    ] = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """Saves and loads on two local Ray nodes, beside plain copies, raw TCP and bare NCCL."""
    from benchmarks.transfer import run

    run(size, device, rounds).show(as_json)


@app.command()
def keys(rounds: Rounds = 101, as_json: Json = False) -> None:
    """All 2,048 block hashes of a 32k-token list, beside vLLM's block hashing."""
    from benchmarks.keys import run

    run(rounds).show(as_json)


@app.command()
def pool(
    size: Annotated[str, typer.Option(help="The pool's size. No such memory is taken.")] = "8GiB",
    max_pages: Annotated[
        int, typer.Option(min=200_000, help="In the largest timed pool.")
    ] = 1_000_000,
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """How full the pool stays as traffic shifts, beside fixed splits; and the cost of a page."""
    from benchmarks.pool import run

    run(size, max_pages, rounds).show(as_json)


if __name__ == "__main__":
    main(app)
