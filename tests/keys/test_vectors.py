import json
import os
import subprocess
import sys

import pytest

from tests.keys import reference
from tests.keys.vectors import FIELDS, HEADER, ROOT, VECTORS

DOCUMENTED = [vector["keys"] for vector in VECTORS]


@pytest.mark.parametrize("seed", ["0", "1", "4242"])
def test_the_documented_vectors_hold_in_another_process_which_imports_no_torch(seed):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.keys.vectors"],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": seed},
    )
    assert json.loads(output) == [HEADER["digest"], DOCUMENTED, False]


def test_the_documented_format_gives_the_documented_vectors():
    assert len(VECTORS) >= 6
    assert reference.namespace_digest(FIELDS).hex() == HEADER["digest"]
    assert [reference.block_hashes(FIELDS, each["request"]) for each in VECTORS] == DOCUMENTED
