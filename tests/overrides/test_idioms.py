import pytest
import torch
from idioms import LINES, SIZES, check_idiom
from torch._dynamo.testing import CompileCounterWithBackend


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
        pytest.param(line, marks=[] if number in (3, 9, 29) else pytest.mark.slow)
        for number, line in enumerate(LINES)
    ],
)
def test_compiled_as_one_graph_for_any_sizes(line):
    torch.compiler.reset()
    counter, compiled = CompileCounterWithBackend("aot_eager"), []

    def run(function):
        compiled.append(torch.compile(function, backend=counter, fullgraph=True))
        return compiled[0]

    check_idiom(line)  # einops fills a cache, on which Dynamo guards.
    check_idiom(line, run=run)
    check_idiom(line, [(8, 4), (4, 4), (2, 6), (6, 10), (4, 2)], run=run)
    assert counter.frame_count == 1
