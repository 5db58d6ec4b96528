import pytest
from idioms import LINES, SIZES, check_idiom, check_one_graph


@pytest.mark.parametrize("line", LINES)
def test_on_each_back_end(backend, line):
    check_idiom(line, device=backend.device)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("line", LINES)
def test_where_n_equals_another_size(line, count):
    check_idiom(line, [*SIZES, (4, 4)][-count:])


# Heads, a class token and windows, and the rest in the long run.
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=[] if number in (3, 9, 34) else pytest.mark.slow)
        for number, line in enumerate(LINES)
    ],
)
def test_compiled_as_one_graph_for_any_sizes(line):
    check_one_graph(line)
