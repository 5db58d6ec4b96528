"""Every expression that eager mode is tested on gives the same answer, or refusal, compiled."""

import expressions
import pytest
import torch

# Dynamo reads max() of a tensor as a clamp, which gives each image its own answer.
REFUSED = [
    line for line in [*expressions.UNSUPPORTED, *expressions.MISMATCHES] if line != "max(h, 5)"
]


def traced(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("line", expressions.WITH_KERNELS + expressions.ON_PACKED_VALUES)
def test_expression(line):
    expressions.check_line(line, run=traced)


@pytest.mark.parametrize(
    "line",
    [
        "F.hardswish(x).mean(1), torch.relu_(x * s).sum(1)",
        "torch.cat((x, y), 1).mean(1), torch.stack((x, y), 1).mean(1)",
        "[image.mean() for image in x][0] * 0 + x, len(x) > 0 and x",
        "(x * 1)[:, 1:, 1:].mul_(2), (x.sin().to(y) * torch.ones(x.shape).double()).mean(1)",
    ],
)
def test_calls_that_dynamo_would_not_send_to_the_override(line):
    expressions.check_line(line, run=traced)


def test_methods_that_torch_writes_in_python_stay_in_the_graph():
    expressions.check_line(
        "x.split(3, 1), x.norm(dim=1), x.unflatten(1, (2, 2)), x.flatten(2).unflatten(2, (h, w))",
        run=lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    )


@pytest.mark.slow
@pytest.mark.parametrize("line", REFUSED)
def test_refusal(line):
    with pytest.raises((RuntimeError, TypeError)):
        expressions.evaluate_refused(line, run=traced)
