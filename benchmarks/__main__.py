"""`python -m benchmarks NAME`. Each NAME is a module here with a `command`."""

import sys
from importlib import import_module

import typer

from kvcluster.cli.main import main

NAMES = (
    *(
        "transfer",
        "disk",
        "lookup",
        "fleet",
        "failover",
        "keys",
        "pool",
        "bookkeeping",
        "stalls",
        "vllm",
        "gpu",
    ),
    *("gpu-check", "soak", "step-cache", "blend", "charts"),
)

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def benchmarks() -> None:
    """Measure kvcluster beside the alternatives. In every ratio, higher is better."""


if __name__ == "__main__":
    # Only the one asked for, since each has its own heavy imports.
    for name in set(sys.argv[1:2]) & set(NAMES) or NAMES:
        app.command(name)(import_module(f"benchmarks.{name.replace('-', '_')}").command)
    main(app)
