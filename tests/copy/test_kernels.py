import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from kvcluster.copy import kernels
from kvcluster.copy.engine_copy import strided_bytes
from kvcluster.copy.kernels import key_seed
from tests.copy.layouts import LAYOUTS, check_copy, engine_plane, noise, reference_checksum


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
def test_nvrtc_compiles_every_kernel(architecture):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(kernels.SOURCE, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}"])
    finally:
        assert not nvrtc.getProgramLog(program).strip("\0 \n")
    binary = nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)
    for name in ("copy_pages_16", "copy_pages_4", "copy_pages_1", "checksum_pages"):
        assert f".text.{name}\0".encode() in binary


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Launches a kernel that was built for the host, where a misaligned word traps too."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "kernels.cu").write_text(kernels.SOURCE)
    source = Path(__file__).with_name("kernels_on_host.cpp")
    flags = [
        "-O1",
        "-shared",
        "-fPIC",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]
    subprocess.run(["g++", *flags, "-I", folder, source, "-o", folder / "host.so"], check=True)
    library = ctypes.CDLL(str(folder / "host.so"))

    def run(launch, *pointers, flag=0):
        pointers = map(ctypes.c_void_p, pointers)
        library.launch(library[launch.kernel], *launch.grid, kernels.THREADS, *pointers, int(flag))

    return run


@pytest.mark.parametrize("to_pool", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "tokens", "heads", "widths"),
    [
        (torch.bfloat16, 16, 4, (64, 64)),
        (torch.bfloat16, 16, 3, (48, 32)),
        (torch.float32, 4, 3, (5, 7)),
        (torch.float8_e4m3fn, 5, 2, (3, 9)),
        (torch.float16, 1, 3, (8, 8)),
        (torch.float16, 8, 1, (8, 16)),
    ],
)
def test_the_copy_kernel_moves_exact_bytes(run, layout, dtype, tokens, heads, widths, to_pool):
    pool = torch.empty(1 << 18, dtype=torch.uint8).numpy()

    def copy(planes, offsets, blocks, to_pool):
        launch = kernels.copy_launch([strided_bytes(each) for each in planes], offsets, blocks)
        table = launch.table.ctypes.data
        run(launch, pool.ctypes.data, table, table + launch.pages_at, flag=to_pool)

    shapes = [(7, tokens, heads, width) for width in widths * 2]
    check_copy(copy, pool, layout, dtype, shapes, [5, 1, 2, 6], [0, 6, 3, 4], to_pool)


@pytest.mark.parametrize(
    ("layout", "dtype", "offset", "word"),
    [
        ("token_major", torch.bfloat16, 1024, 16),
        ("head_major", torch.bfloat16, 1024, 16),
        ("token_major", torch.bfloat16, 1028, 4),
        ("misaligned", torch.float32, 1024, 4),
        ("misaligned", torch.bfloat16, 1024, 1),
    ],
)
def test_a_launch_takes_the_widest_word_that_is_aligned(layout, dtype, offset, word):
    plane, _ = engine_plane(layout, (2, 4, 2, 8), dtype)
    assert kernels.copy_launch([strided_bytes(plane)], [offset], [1]).kernel == f"copy_pages_{word}"


@pytest.mark.parametrize("size", [24, 1001, 600_000])
def test_a_checksum_depends_on_the_key_and_every_word_but_not_the_slot(run, size):
    page = noise(size)
    pages = np.tile(page, (7, 1))
    pages[3, 0] ^= 1
    pages[4, -1] ^= 128
    pages[5, :16] = np.append(page[8:16], page[:8])
    pages[6] = 0
    keys = [b"key", b"key", b"other", b"key", b"key", b"key", b"key"]
    launch = kernels.checksum_launch(keys, range(0, 7 * size, size), size)
    sums = np.zeros(7, np.uint64)

    run(launch, pages.ctypes.data, launch.table.ctypes.data, sums.ctypes.data)

    assert sums[0] == sums[1] == reference_checksum(key_seed(b"key"), page)
    assert len(set(sums.tolist()) - {0}) == 6
