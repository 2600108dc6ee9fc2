"""Runs the soak on a local cluster of its own, which leaves the job's Ray cluster alone.

ray job submit --working-dir . -- python -m ray_jobs.soak --seconds 600 --json
"""

import typer

from benchmarks.soak import command
from kvcluster.cli.main import main

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(command)
    main(app)
