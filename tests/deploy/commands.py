"""Runs kvcluster as a user does, in a process of its own."""

import json
import os
import shlex
import subprocess
import sys

import yaml

from tests.builders import TINY_CONFIG

KVCLUSTER = [sys.executable, "-m", "kvcluster"]


def write_config(folder, **changes):
    """For `tiny_model`. A setting changed to None is left out."""
    (folder / "model.json").write_text(json.dumps(TINY_CONFIG))
    settings = {
        "model": str(folder / "model.json"),
        "weights": "v1",
        "pool": {"size": "4MiB", "device": "cpu"},
    } | changes
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump({k: v for k, v in settings.items() if v is not None}))
    return path


def run(*command, env=None):
    return subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), capture_output=True, text=True
    )


def output_of(*command, env=None):
    done = run(*command, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def job(ray_cluster, folder, *arguments):
    """Runs Python through `ray job submit`, which prints the job's log."""
    return run(
        *(sys.executable, "-m", "ray.scripts.scripts", "job", "submit"),
        *("--working-dir", folder, "--", shlex.quote(sys.executable), *arguments),
        env=ray_cluster.ray_variables | {"RAY_ADDRESS": ray_cluster.started.dashboard_url},
    )


def submit(ray_cluster, folder, *arguments):
    done = job(ray_cluster, folder, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def incarnations(state):
    return {shard["name"]: shard["incarnation"] for shard in state["shards"]}


def error_of(*command, env=None):
    """The one line of a command that must fail."""
    done = run(*command, env=env)
    assert done.returncode != 0
    assert done.stdout == ""
    assert done.stderr.startswith("kvcluster: "), done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr
