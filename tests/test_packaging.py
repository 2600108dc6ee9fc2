import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (file.parent.relative_to(ROOT) for file in ROOT.glob("kvcluster/**/__init__.py"))
    assert set(listed) == {".".join(folder.parts) for folder in folders} | {"kvcluster_actors"}
