"""What runs packed and what must not, on the first batch and on later ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchragged
from adapting import (
    LATER_SIZES,
    Model,
    around,
    assert_as_alone,
    batch,
    conv,
    packed,
    ramp,
    reason,
)
from torchragged import RaggedBatch, adapt


def test_a_model_that_needs_no_help_runs_packed_as_a_whole():
    model = nn.Sequential(conv(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    assert [tuple(entry) for entry in adapted.report()] == [("", "Sequential", True, "")]


def test_the_report_says_what_ran_how_and_why():
    adapted = adapt(around(nn.Sequential(conv(), around(conv()))))
    assert str(adapted.report()) == "no batch has run yet"
    adapted(batch())
    assert packed(adapted) == {"child.0", "child.1.child"}
    lines = str(adapted.report()).splitlines()
    assert lines[0].startswith("per image  (model) (Model): ") and "arange" in lines[0]
    assert lines[2] == "packed     child.0 (Conv2d)" and len(lines) == 5


def tokens(self, x):
    height, width = x.shape[2:]
    rows = self.embed(ramp(x).flatten(2).transpose(1, 2))
    table = torch.arange(height * width, dtype=x.dtype)[:, None].cos().expand(-1, 4)
    return self.block(rows, table, size=(height, width), scale=height / width)


def block(self, rows, table, *, size, scale):
    mixed = self.attention(rows + table, rows, rows, need_weights=False)[0] * scale
    return self.conv(mixed.transpose(1, 2).reshape(len(rows), 4, *size))


def sequence_first(self, x):
    rows = ramp(x).flatten(2).permute(2, 0, 1)
    return self.attention(rows, rows, rows)[0].permute(1, 2, 0)


def regions(self, x):
    columns = ramp(x)[0].permute(2, 0, 1)[1:, :, :1]  # None at all for an image 1 wide.
    return self.head(columns.flatten(1)).sum(0, keepdim=True) + x.mean()


def viewing(self, x):
    return self.conv(ramp(x)).view(1, -1).square().mean(1)


def channels_last_viewing(self, x):
    maps = self.child(ramp(x))
    return maps.permute(0, 2, 3, 1).view(1, -1, 3).cumsum(1)


def optional(self, x):
    x = self.wide(x) if int(x.shape[3]) > 6 else x
    return self.last(x)


def own_weights(self, x):
    maps = F.conv2d(ramp(x), self.conv.weight, self.conv.bias, padding=1)
    return F.linear(maps.flatten(2).mT, self.linear.weight)


def attention(channels, **options):
    return nn.MultiheadAttention(channels, 1, **options)


PACKED = {
    "tokens, a table, ints and floats": (
        lambda: Model(
            tokens,
            embed=nn.Linear(3, 4),
            block=Model(block, attention=attention(4, batch_first=True), conv=conv(4)),
        ),
        {"embed", "block"},
    ),
    "sequence first": (lambda: Model(sequence_first, attention=attention(3)), set()),
    "regions": (lambda: Model(regions, head=nn.Linear(3, 2)), {"head"}),
    "weights without their modules": (
        lambda: around(Model(own_weights, conv=conv(), linear=nn.Linear(3, 2))),
        {"child.conv2d()", "child.linear()"},
    ),
    "a view of a result": (lambda: Model(viewing, conv=conv()), {"conv"}),
    "a view of a channels-last result": (
        lambda: Model(
            channels_last_viewing,
            child=Model(
                lambda self, x: self.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
                linear=nn.Linear(3, 3),
            ),
        ),
        {"child"},
    ),
    "a child that only some images call": (
        lambda: Model(optional, wide=conv(), last=conv()),
        {"wide", "last"},
    ),
}


@pytest.mark.parametrize("name", PACKED)
def test_children_run_packed_and_later_batches_are_right(name):
    build, expected = PACKED[name]
    model = build().double()
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    assert packed(adapted) >= expected
    for sizes in LATER_SIZES:
        assert_as_alone(adapted, model, batch(sizes))


@pytest.mark.parametrize("first", LATER_SIZES, ids=str)
@pytest.mark.parametrize("name", PACKED)
def test_the_first_batch_may_be_any(name, first):
    model = PACKED[name][0]().double()
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch(first))
    assert_as_alone(adapted, model, batch())


def rows(x):
    return x.mean((2, 3), keepdim=True)


def products(matrix):
    return matrix @ matrix.T


MIXING = {
    "mean": lambda x: x - x.mean(),
    "mean of channels": lambda x: x - x.mean((0, 2, 3), keepdim=True),
    "mean of rows": lambda x: x - rows(x).mean(0),
    "max": lambda x: x / x.abs().max(),
    "softmax": lambda x: x * rows(x).softmax(0),
    "flip": lambda x: x + rows(x).flip(0),
    "first image": lambda x: x + x[0].mean(),
    "products of rows": lambda x: x * products(rows(x).flatten(1)).sum(1).view(-1, 1, 1, 1),
    "count": lambda x: x / len(x),
    "elements": lambda x: x / x.numel(),
    "isinstance": lambda x: x * (2 if isinstance(x.shape[2], int) else 3),
}


@pytest.mark.parametrize("sizes", [None, [(5, 5)] * 3, [(5, 6), (4, 7)]], ids=str)
@pytest.mark.parametrize("name", MIXING)
def test_a_child_that_depends_on_the_batch_does_not_run_packed(name, sizes):
    child = Model(lambda self, x: MIXING[name](self.conv(x)), conv=conv())
    for model in (child, around(child)):
        adapted = adapt(model)
        assert_as_alone(adapted, model, batch(sizes) if sizes else batch())
        assert_as_alone(adapted, model, batch())
        assert {name.rpartition(".")[2] for name in packed(adapted)} == {"conv"}


@pytest.mark.parametrize("name", list(MIXING)[:8])
def test_mixing_is_found_where_the_first_batch_hides_it(name):
    gated = Model(lambda self, x: x + self.gate * MIXING[name](x), gate=torch.zeros(()).double())
    model = around(gated)
    adapted = adapt(model)
    adapted(batch())
    gated.gate.fill_(1)
    assert_as_alone(adapted, model, batch())
    adapted = adapt(model)
    adapted(RaggedBatch.from_images([torch.ones(3, 5, 5).double()] * 4))
    assert_as_alone(adapted, model, batch([(5, 5)] * 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.max() > 50 else x,
        lambda x: x * 2 if rows(x).flatten().tolist()[0] > 50 else x,
        lambda x: torch.where((x > 50).any(), x * 2, x),
        lambda x: torch.where((rows(x) > 50).any(0), x * 2, x),
    ],
)
def test_a_condition_on_the_whole_batch_is_found_while_it_is_false(function):
    model = around(Model(lambda self, x: function(x)))
    adapted = adapt(model)
    adapted(batch())
    x = batch()
    x[0].add_(100)
    assert_as_alone(adapted, model, x)


def by_size(rare):
    def forward(self, x):
        x = self.conv(x)
        if x.shape[2] > 10:
            return rare(x)
        return x

    return around(Model(forward, conv=conv()))


@pytest.mark.parametrize("rare", [torch.sin, ramp, *MIXING.values()])
def test_a_later_batch_may_take_another_branch_inside_a_packed_child(rare):
    model = by_size(rare)
    adapted = adapt(model)
    for sizes, stays_packed in [
        ([(4, 5), (6, 3)], True),
        ([(11, 5), (12, 3)], rare is torch.sin),
        ([(11, 5), (6, 3)], False),
        ([(5, 5), (6, 3)], True),
    ]:
        assert_as_alone(adapted, model, batch(sizes))
        assert packed(adapted) == ({"child"} if stays_packed else {"child.conv"})


@pytest.mark.parametrize("first", [[(4, 4)] * 3, [(4, 6), (6, 4), (3, 8), (9, 9)]], ids=str)
def test_a_count_of_elements_that_equal_areas_made_right(first):
    model = Model(lambda self, x: self.conv(x) / (x.numel() // len(x)), conv=conv())
    adapted = adapt(model)
    for sizes in first, [(4, 5), (6, 3)], first:
        assert_as_alone(adapted, model, batch(sizes))


def remembering(self, x):
    self.height = x.shape[2]
    return self.first(x) / self.height


STEPS = [
    lambda self, x: self.second(self.first(x)),
    lambda self, x: self.second(ramp(x)) + self.first(x),
    lambda self, x: self.first(x) if x.shape[2] > 4 else self.second(x).sin(),
    lambda self, x: self.first(x - x.mean() if x.shape[3] < 3 else x),
    lambda self, x: self.first(F.pad(x, (0, 1)) if x.shape[3] % 2 else x * 1).mul_(0.5),
    lambda self, x: self.first(x.transpose(2, 3)) * self.second(rows(x)).mean((2, 3), True),
    lambda self, x: self.first(self.first(x)).sin(),
    remembering,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_models_on_random_batches(seed):
    rng = random.Random(seed)

    def tree(depth):
        if depth == 0:
            return conv()
        steps = STEPS if depth == 1 else [step for step in STEPS if step is not STEPS[1]]
        return Model(rng.choice(steps), first=tree(depth - 1), second=tree(rng.randrange(depth)))

    model = tree(3)
    adapted = adapt(model)
    for _ in range(5):
        heights, widths = [rng.choice([[2], [6], [1, 2], [5, 6, 8], range(1, 9)]) for _ in "hw"]
        sizes = [(rng.choice(heights), rng.choice(widths)) for _ in range(rng.randint(1, 5))]
        assert_as_alone(adapted, model, batch(sizes), tolerance=1e-9)


def test_a_child_that_keeps_failing_is_no_longer_tried():
    model = by_size(torch.sin)
    adapted = adapt(model)
    for sizes in ([(4, 5), (6, 3)], *[[(11, 5), (6, 3)]] * 3):
        assert_as_alone(adapted, model, batch(sizes))
    assert_as_alone(adapted, model, batch([(4, 5), (6, 3)]))
    assert "holds for image 0 but not for image 1" in reason(adapted, "child")


def test_an_argument_may_choose_the_dimension():
    child = Model(lambda self, x, dim: x.softmax(dim))
    model = Model(
        lambda self, x, dim: self.child(ramp(x).mean((2, 3)), dim) + x.mean(), child=child
    )
    adapted = adapt(model)
    for dim in (1, 0):
        assert_as_alone(adapted, model, batch(), dim=dim)


def test_a_table_as_long_as_the_batch_is_not_split():
    child = Model(lambda self, x, table: (x * table).sum(0, keepdim=True))
    model = Model(lambda self, x: self.child(ramp(x), self.table), child=child)
    model.table = torch.randn(4, 1, 1, 1).double()
    adapted = adapt(model)
    for sizes in ([(6, 9), (8, 5), (4, 4), (7, 10)], *LATER_SIZES):
        assert_as_alone(adapted, model, batch(sizes))


class Normalizing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


def test_a_gradient_that_depends_on_the_batch_is_found():
    hooked = conv()
    hooked.register_full_backward_hook(lambda _, grads, __: (grads[0] / grads[0].norm(),))
    for child in (Model(lambda self, x: Normalizing.apply(x)), hooked):
        model = around(child)
        adapted = adapt(model)
        with torch.no_grad():
            adapted(batch())
        assert_as_alone(adapted, model, batch())
        assert "gradient" in reason(adapted, "child")


def test_a_backward_hook_may_come_after_the_first_batch():
    model = around(conv())
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    model.child.register_full_backward_hook(lambda _, grads, __: (grads[0] / grads[0].norm(),))
    assert_as_alone(adapted, model, batch())


def test_our_own_layers_run_packed():
    layers = torchragged.nn.Conv2d(3, 4, 3, 2, activation="relu"), torchragged.nn.SampleNorm(2, 4)
    child = nn.Sequential(*layers, torchragged.nn.GlobalAvgPool2d()).double()
    fused = torchragged.fuse(nn.Sequential(conv(), nn.BatchNorm2d(3), nn.ReLU()).double().eval())
    for model in (around(child), around(fused)):
        adapted = adapt(model)
        assert_as_alone(adapted, model, batch())
        assert packed(adapted) == {"child"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_child_never_sees_the_packed_buffer():
    model = around(torch.jit.script(nn.Sequential(nn.Softmax(1), nn.Tanh())))
    assert_as_alone(adapt(model), model, batch())
    with pytest.raises(NotImplementedError, match=r"cannot span the batch.*TorchScript"):
        adapt(around(torch.jit.script(nn.BatchNorm2d(3))))(batch())


def test_sides_that_agree_by_chance_need_no_rehearsal_of_their_own(monkeypatch):
    model = around(conv())
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    monkeypatch.delattr("torchragged._adapt.plan.prove")
    for sizes in [(5, 4), (5, 8)], [(3, 6), (7, 6)], [(6, 6)] * 3:
        assert_as_alone(adapted, model, batch(sizes))
        assert packed(adapted) == {"child"}


def test_a_replaced_child_is_rehearsed_anew():
    model = around(nn.Sequential(conv()))
    adapted = adapt(model)
    adapted(batch())
    model.child[0] = Model(lambda self, x: x - x.mean())
    assert_as_alone(adapted, model, batch())


def test_a_child_that_returns_a_loss_runs_for_each_image():
    def forward(self, x):
        return self.loss(self.conv(x), x)

    model = Model(forward, conv=conv(), loss=Model(lambda self, x, y: F.mse_loss(x, y)))
    adapted, x = adapt(model), batch()
    loss = assert_as_alone(adapted, model, x)
    assert packed(adapted) == {"conv"} and abs(loss - model(x)) > 1e-3


@pytest.mark.parametrize("kind", ["closure", "method", "global", "object", "argument"])
def test_the_modules_that_a_function_uses_run_packed(kind, monkeypatch):
    layer = conv()

    class Pipeline:
        def __init__(self):
            self.layers = [layer]

        def __call__(self, x):
            return self.layers[0](ramp(x))

    monkeypatch.setitem(globals(), "LAYER", layer)
    function = {
        "closure": lambda x: layer(ramp(x)),
        "method": around(layer).forward,
        "global": lambda x: LAYER(ramp(x)),  # noqa: F821
        "object": Pipeline(),
        "argument": lambda x, given: given(ramp(x)),
    }[kind]
    adapted = adapt(function)
    assert not isinstance(adapted, nn.Module)
    assert_as_alone(adapted, function, batch(), **{"given": layer} if kind == "argument" else {})
    assert [entry.kind for entry in adapted.report() if entry.packed] == ["Conv2d"]


def test_an_adapted_model_may_be_a_child():
    inner = around(conv())
    for outer in (around, lambda child: nn.Sequential(conv(), child)):
        model = outer(adapt(inner))
        assert_as_alone(adapt(model), model, batch())
        assert_as_alone(adapt(adapt(model)), model, batch())
    assert_as_alone(model, model, batch())


@pytest.mark.parametrize(
    "count",
    [
        lambda found: len(found.unique()),
        lambda found: len(found.nonzero()),
        lambda found: len(torch.where(found)[0]),
        lambda found: found.double().histc(2, 0, 1)[1],
    ],
)
def test_a_search_that_finds_nothing_at_first_still_runs_for_each_image(count):
    model = Model(lambda self, x: x * (1 + count(x.nan_to_num() > 50)))
    adapted, later = adapt(model), batch()
    assert_as_alone(adapted, model, batch())
    later[1, 0, 0, 0] = 99
    assert_as_alone(adapted, model, later)
    assert "would span the batch" in reason(adapted, "")
