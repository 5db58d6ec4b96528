import pytest
from idioms import LINES, SIZES, check_idiom


@pytest.mark.parametrize("line", LINES)
def test_on_each_back_end(backend, line):
    check_idiom(line, device=backend.device)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("line", LINES)
def test_where_n_equals_another_size(line, count):
    check_idiom(line, [*SIZES, (4, 4)][-count:])
