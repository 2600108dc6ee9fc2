"""Plays a trace on a running deployment, with real bytes. See docs/replay.md.

ray job submit --working-dir . -- python ray_jobs/replay.py trace.jsonl --requests 2000
"""

from kvcluster.cli.live_replay import app
from kvcluster.cli.main import main

if __name__ == "__main__":
    main(app)
