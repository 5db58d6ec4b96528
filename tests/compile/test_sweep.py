"""Python's operators and builtins, and every attribute of a tensor, compiled as against eager."""

import pytest
import sweep
import torch

ARITHMETIC = ["+", "-", "*", "/", "//", "%", "**"]
BITWISE = ["&", "|", "^", "<<", ">>"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


def uses_of(symbol):
    """With each kind of operand on each side, and in place."""
    if symbol in BITWISE:
        pairs = ["k 2", "2 k", "k j", "h 2", "2 h"]
    elif symbol == "@":
        return ["x.movedim(1, -1) @ c[:, 0]", "z = x.movedim(1, -1); z @= c[:, 0]; z", "c @ x"]
    else:
        pairs = ["x 2", "2 x", "x y", "s x", "x h", "h x", "h 2", "2 h", "h w"]
    lines = [pair.replace(" ", f" {symbol} ") for pair in pairs]
    if symbol not in COMPARISONS:
        own = "k" if symbol in BITWISE else "x"
        lines += [f"z = {a}; z {symbol}= {b}; z" for a, b in [(own, 2), (2, own), ("h", 2)]]
    return lines


BUILTINS = """
abs(x), abs(-h), pow(x, 2), pow(2, x), pow(h, 2), -x, +x, ~k, +h, ~h
round(h / 2), math.ceil(h / 2), math.floor(h / 2), divmod(h, 2), sum([x, y]), sum([h, w])
len(x), x == None, None != h, x is y, isinstance(x, RaggedBatch), isinstance(h, int), type(x)
operator.sub(1, x), x.__rsub__(1), x.__pow__(2), x.__abs__(), torch.Tensor.mul(x, 2), x.data * 2
""".strip().splitlines()
ASSIGNMENTS = """
x[..., :1] = 0; x
x[:, 1] = 2; x
x[:, :, 1:] = y[:, :, 1:]; x
x[..., : w // 2] += 1; x
x[x > 0.5] = 0; x
operator.setitem(k, (..., slice(1)), 0); k
x.data.mul_(2); x
""".strip().splitlines()
# These give what eager mode gives, which for many is a refusal, but not in one graph.
BREAKING = """
x[0] = 0; x
x[1:] = 0; x
x[0:, :, : h - 1]
c[0] = x; c
s[k > 1] = 0; s
c += x; c
x.data = y; x
x.requires_grad = True; x
x.grad = y; x.grad
del x[0]; x
max(x, y)
min([x, 0])
sum(x[:, :, :2, :2])
sum(h)
round(x)
divmod(x, 2)
divmod(20, h)
math.ceil(x)
math.trunc(h / 2)
math.sqrt(h)
int(h)
float(x)
bool(h), not h
not x
0.5 in x
len(h)
list(x)
list(h)
list(reversed(x))
str(x), repr(h), f"{h}"
copy.deepcopy(x)
[1] * h
[1, 2][h]
np.float64(2) * x, x * np.float32(2)
x * np.ones((4, 1, 1))
np.ones((4, 1, 1)) * x
torch.mul(x, np.ones((4, 1, 1)))
np.asarray(x)
c.mul(other=x)
torch.ones(9)[:h]
torch.arange(h)
torch.Size([1, 2, h, w])
torch.tensor([h, w])
torch.ops.aten.mul(x, c)
hasattr(x, "T"), hasattr(x, "shape"), hasattr(x, "nothing"), getattr(x, "mT", 3)
""".strip().splitlines()


def test_the_operators_that_torch_writes_in_python():
    sweep.check(["1 - x, x**2, 2**x, 1 / x, x // 2, 2 % x, 1 << k", "x **= 2; x"])


def test_builtins():
    sweep.check(BUILTINS)


def test_assignment():
    sweep.check(ASSIGNMENTS, backend="aot_eager")


@pytest.mark.parametrize(
    "line", ["x[0] = 0; x", "max(x, y)", "x * np.ones((4, 1, 1))", "repr(x)", "x.requires_grad_()"]
)
def test_what_is_left_to_eager_mode(line):
    sweep.check([line], breaks=True, backend="aot_eager")


def test_a_call_that_dynamo_keeps_from_the_override_is_left_to_eager_mode(monkeypatch):
    from torchragged._dynamo import patches

    sweep.check(["x + 1"], places=["input"])
    monkeypatch.setattr(patches, "_dispatching_functions", set)
    sweep.check(["F.hardswish(x), torch.relu_(x * s)"], breaks=True)


@pytest.mark.slow
@pytest.mark.parametrize("symbol", [*ARITHMETIC, *BITWISE, *COMPARISONS, "@"])
def test_operator(symbol):
    sweep.check(uses_of(symbol))


@pytest.mark.slow
@pytest.mark.parametrize("line", BREAKING)
def test_breaking(line):
    sweep.check([line], breaks=True)


NAMES = [name for name in dir(torch.Tensor) if name[0] != "_"]
ARGUMENTS = ["", "1", "y", "j", "1, 2", "y, y", "x > 0.5, 1", "x.shape", "1, (2, 2)", "0, 2, 3, 1"]
# Their results are addresses, or uninitialized.
UNREPEATABLE = "const_data_ptr data_ptr new_empty"
# Dynamo breaks the graph for these, as it does for most of them on any tensor.
NOT_IN_A_GRAPH = """
    allclose backward detach_ equal grad grad_fn is_inference is_leaf is_pinned is_shared is_signed
    nbytes output_nr register_hook requires_grad_ retain_grad retains_grad share_memory_ tolist
    unbind untyped_storage random_ squeeze_ swapaxes_ swapdims_ transpose_ unsqueeze_
"""
# With the first arguments that suit them, these choose images.
NOT_IN_A_GRAPH += "chunk flipud split tensor_split vsplit"


def use_of(name, owners):
    """A line that uses an attribute, and that runs if any of these arguments suit it."""
    if not callable(getattr(torch.Tensor, name)):
        return f"{owners[0]}.{name}"
    lines = [f"{owner}.{name}({arguments})" for owner in owners for arguments in ARGUMENTS]
    return next(filter(sweep.runs_eagerly, lines), lines[0])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
@pytest.mark.parametrize("owners", ["xk", "h"])
def test_attributes(owners, part):
    names = [name for name in NAMES[part::8] if name not in UNREPEATABLE.split()]
    lines = {name: use_of(name, owners) for name in names}
    breaking = [lines.pop(name) for name in NOT_IN_A_GRAPH.split() if name in lines]
    refused = {name for name, line in lines.items() if not sweep.runs_eagerly(line)}
    # A refused method takes the same path as the next, unless Dynamo has code of its own for it.
    special = " ".join(dir(torch._dynamo.variables.TensorVariable)) + " "
    alike = [n for n in lines if n in refused and f"_{n} " not in special and "(" in lines[n]]
    sweep.check([line for name, line in lines.items() if name not in alike[2:]])
    sweep.check(breaking, breaks=True)
