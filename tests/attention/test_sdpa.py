import pytest
from attention_cases import LINES, SIZES, as_function, check


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("line", LINES)
def test_each_image_gets_what_it_would_alone(line, count):
    check(as_function(line), sizes=SIZES[:count])
