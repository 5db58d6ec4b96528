"""TORCH_CUDA_ARCH_LIST, in the spellings that torch takes."""

import re

import pytest

from emulator import harness

CUDA_13 = "75;80;86;87;89;90;100;103;110;120;121"
CUDA_12_4 = "70;75;80;86;87;89;90"


def targets(folder, requested, known=CUDA_13):
    script = folder / "script.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        f'include("{harness.ROOT}/csrc/cuda/targets.cmake")\n'
        f'cuda_target_flags(flags "{requested}" "{known}")\n'
        'message(STATUS "${flags}")\n'
    )
    return " ".join(re.findall(r",code=(\w+)", harness.run_tool("cmake", "-P", script)))


@pytest.mark.parametrize(
    ("requested", "known", "expected"),
    [
        ("", CUDA_13, "sm_80 compute_80 sm_86 sm_90a sm_100 sm_120"),
        ("", CUDA_12_4, "sm_80 compute_80 sm_86 sm_90a"),
        ("8.0;9.0", CUDA_13, "sm_80 sm_90a"),
        ("7.5 8.9 9.0a 9.0+PTX", CUDA_13, "sm_89 sm_90a compute_90"),
        ("Ampere;Ampere+Tegra", CUDA_13, "sm_80 sm_86 compute_86 sm_87"),
        ("10.0a 12.0+PTX", CUDA_13, "sm_100a sm_120 compute_120"),
    ],
)
def test_spelling(tmp_path, requested, known, expected):
    assert targets(tmp_path, requested, known) == expected


@pytest.mark.parametrize(
    ("requested", "message"),
    [("sm_80", "is not a target"), ("7.5", "names no target"), ("12.0", "does not know 12.0")],
)
def test_bad_list_names_the_cause(tmp_path, requested, message):
    with pytest.raises(RuntimeError, match=message):
        targets(tmp_path, requested, CUDA_12_4)
