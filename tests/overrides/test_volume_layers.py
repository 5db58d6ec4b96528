"""Pooling, resizing, padding, norms and losses on signals, images and volumes."""

import pytest
from volume_lines import BEYOND_SIGNALS, ON_PACKED_VALUES, WITH_KERNELS, check_line, check_one_graph

LINES = WITH_KERNELS + ON_PACKED_VALUES


@pytest.mark.parametrize("line", WITH_KERNELS + BEYOND_SIGNALS)
def test_volumes_on_each_back_end(backend, line):
    check_line(line, device=backend.device)


@pytest.mark.parametrize("sides", [1, 2, 3])
@pytest.mark.parametrize("line", LINES)
def test_every_rank(line, sides):
    check_line(line, sides)


@pytest.mark.parametrize("line", BEYOND_SIGNALS)
def test_images(line):
    check_line(line, 2)


@pytest.mark.parametrize(
    "sizes",
    [[(4, 5, 5), (7, 5, 5)], [(4, 4, 4)] * 4, [(5, 4, 6)]],
    ids=["clips", "four cubes of four", "one"],
)
@pytest.mark.parametrize("line", LINES + BEYOND_SIGNALS)
def test_where_sizes_agree(line, sizes):
    check_line(line, sizes=sizes)


@pytest.mark.slow
@pytest.mark.parametrize("sides", [1, 3])
@pytest.mark.parametrize("line", LINES)
def test_compiled_as_one_graph_for_any_sizes(line, sides):
    check_one_graph(line, sides)
