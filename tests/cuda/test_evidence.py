from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.gpu import evidence, sass
from torchragged import _backends


@pytest.mark.skipif(not _backends.library("cuda").exists(), reason="built without CUDA")
def test_machine_code():
    assert evidence.check_machine_code() == []


def test_memory_traffic():
    assert evidence.check_traffic() == []


GOOD = sass.Kernel(
    "window_gemm<forward, TensorCores<BFloat16>, Tiling<128, 128, 64, 64, 64, 4, 2>>",
    "sm_80",
    registers=240,
    local_bytes=0,
    main_loop=Counter(HMMA=64, LDSM=16, LDGSTS=8, IMAD=80),
)


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({}, []),
        ({"local_bytes": 8}, ["8 bytes of local memory"]),
        ({"main_loop": Counter(HMMA=64, LDSM=16)}, ["no LDGSTS in the main loop"]),
        ({"main_loop": GOOD.main_loop + Counter(MOV=57)}, ["225 instructions for 64 HMMA"]),
    ],
)
def test_rules_can_fail(change, faults):
    assert list(evidence.code_faults(replace(GOOD, **change))) == faults
