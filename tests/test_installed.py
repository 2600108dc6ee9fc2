"""kvcluster as pip installs it, away from the checkout.

The new environment borrows third-party packages from this one, which saves gigabytes. It is given
only those that kvcluster[transformers] requires, so an undeclared import fails.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kvcluster.copy import host_copy
from kvcluster.deploy.local import find_redis_server

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]
HELP_IMPORTS = """
import atexit, sys
heavy = {"torch", "ray", "pydantic", "numpy"}
atexit.register(lambda: print("loaded:", sorted(heavy & {*sys.modules})))
sys.argv[1:] = ["--help"]
from kvcluster.cli.main import main
main()
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_help_imports_nothing_heavy():
    out = run(sys.executable, "-c", HELP_IMPORTS).stdout
    assert "doctor" in out
    assert out.endswith("loaded: []\n")


def required_distributions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["transformers"]
    waiting, seen = list(map(Requirement, declared)), set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += (r for r in needs if not r.marker or r.marker.evaluate({"extra": extra}))
    return [metadata.distribution(name) for name in {name for name, _ in seen}]


def new_environment(folder):
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in required_distributions():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("kvcluster", "actors"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        run(*git, *step)
    return folder


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("source", "index"), [("wheel", "memory"), ("git", "redis")])
def test_the_demo_runs_beside_a_users_actors_py(repository, tmp_path, source, index):
    environment = new_environment(tmp_path / "env")
    python, programs = environment / "bin/python", environment / "bin"
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    if source == "wheel":  # and with no C compiler
        variables["CC"] = "false"
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository, env=variables)
        [target] = tmp_path.glob("kvcluster-*.whl")
    else:
        target = f"git+{repository.as_uri()}"
        (programs / "redis-server").symlink_to(find_redis_server())
    run(*PIP, "--python", python, "install", *OFFLINE, target, env=variables)

    # All that is on PATH except any Redis, which may share a folder with what Ray needs.
    for folder in filter(os.path.isdir, os.get_exec_path()):
        for program in Path(folder).iterdir():
            link = programs / program.name
            if not (program.name.startswith(("redis-", "valkey-")) or os.path.lexists(link)):
                link.symlink_to(program)
    (work := tmp_path / "work").mkdir()
    (work / "actors.py").write_text("raise ImportError('the actors.py of a user')")
    # On the path of every process, Ray's workers too, as a job's working directory is.
    options = {"cwd": work, "env": variables | {"PATH": str(programs), "PYTHONPATH": str(work)}}
    where = "import kvcluster as a, kvcluster_actors as b; print(a.__file__, b.__file__, sep='\\n')"
    for file in run(python, "-c", where, **options).stdout.splitlines():
        assert Path(file).is_relative_to(environment)
    compiled = list(environment.glob("lib/*/site-packages/kvcluster/copy/*.so"))
    assert bool(compiled) == (source == "git" and host_copy.is_compiled())

    done = run(programs / "kvcluster", "demo", "--json", **options)
    report = json.loads(done.stdout)
    assert (report["nodes"], report["index"], report["same_output"]) == (2, index, True)
    assert report["reused_tokens"] > 1500
    assert ("the index is in memory" in done.stderr) == (index == "memory")
