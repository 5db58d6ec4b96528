"""Attributes, buffers, writes, hooks, batch norm and the random state."""

import contextvars
import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from adapting import SIZES, Model, around, assert_as_alone, batch, conv, packed, ramp, reason
from oracle import assert_close
from torchragged import RaggedBatch, adapt

COUNT = len(SIZES)


def counting(function, **members):
    """Counts its runs in every way, before and after the function."""

    def count(self):
        self.in_place += 1
        self.rebound = self.rebound + 1
        self.number += 1
        self.log.append(0)
        self.table["runs"] += 1
        self.frozen.data += 1

    def forward(self, x):
        count(self)
        x = function(self, x)
        count(self)
        return x

    frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
    tensors = {"in_place": torch.zeros(()), "rebound": torch.zeros(()), "frozen": frozen}
    return Model(forward, number=0, log=[], table={"runs": 0}, **tensors, **members)


def runs(module):
    tensors = module.in_place, module.rebound, module.frozen
    (twice,) = {*map(int, tensors), module.number, len(module.log), module.table["runs"]}
    return twice / 2


def test_packed_code_has_its_effects_once_and_other_code_once_for_each_image():
    child = counting(lambda self, x: self.conv(x), conv=conv())
    model = counting(lambda self, x: self.child(ramp(x)), child=child)
    adapted = adapt(model)
    for calls in (1, 2):
        adapted(batch())
        assert packed(adapted) == {"child"}
        assert (runs(model), runs(child)) == (calls * COUNT, calls)


@pytest.mark.parametrize("rare", [ramp, lambda x: x - x.mean()], ids=["raises", "mixes"])
@pytest.mark.parametrize("is_root", [False, True])
def test_a_packed_run_that_fails_half_way_leaves_nothing(rare, is_root):
    def forward(self, x):
        x = self.norm(x.mul_(2))
        torch.rand(3)
        return rare(x) if x.shape[2] > 10 else x

    child, hooked = counting(forward, norm=nn.BatchNorm2d(3).double()), []
    child.norm.register_forward_hook(lambda *_: hooked.append(0))
    adapted = adapt(child if is_root else around(child))
    adapted(batch())
    assert runs(child) == 1
    reference, x = copy.deepcopy(child.norm), batch([(11, 4), (12, 6)])
    reference._forward_hooks.clear()
    reference(RaggedBatch.from_images([2 * (own if is_root else ramp(own)) for own in x]))
    before = x.clone()
    torch.manual_seed(1)
    adapted(x)
    drawn = torch.rand(1)
    torch.manual_seed(1)
    assert drawn == [torch.rand(3), torch.rand(3), torch.rand(1)][-1]
    assert (runs(child), len(hooked), child.norm.num_batches_tracked) == (3, 2, 2)
    assert_close(child.norm.running_var, reference.running_var)
    assert torch.equal(x, before * 2 if is_root else before)


def test_rehearsals_leave_the_random_state_alone():
    def noisy(self, x):
        own = torch.rand(1, generator=self.generator).item()
        return self.child(ramp(x) * random.random() * np.random.rand() * own)

    child = nn.Sequential(conv(), nn.Dropout())
    model = Model(noisy, child=child, generator=torch.Generator())
    adapted, x, found = adapt(model), batch(), []
    for _ in range(2):
        for seed in (torch.manual_seed, random.seed, np.random.seed, model.generator.manual_seed):
            seed(3)
        found.append((adapted(x), torch.rand(1), random.random(), np.random.rand()))
        assert packed(adapted) == {"child"}
    assert torch.equal(found[0][0], found[1][0]) and found[0][1:] == found[1][1:]


def test_dropout_and_dropped_paths_run_packed_and_differ_between_images():
    from timm.layers import DropPath

    model = around(nn.Sequential(nn.Dropout(0.5), DropPath(0.5)))
    adapted = adapt(model)
    x = RaggedBatch.from_images([torch.ones(3, 20 + k, 1) for k in range(32)])
    shares = torch.tensor([(image != 0).float().mean() for image in adapted(x)])
    assert packed(adapted) == {"child"}
    assert 6 <= (shares == 0).sum() <= 26 and abs(shares[shares > 0].mean() - 0.5) < 0.1


def test_a_model_that_seeds_itself_gives_each_image_the_same_noise():
    def forward(self, x):
        torch.manual_seed(5)
        x = self.conv(x)
        return x + torch.randn_like(x)

    model = Model(forward, conv=conv())
    assert_as_alone(adapt(model), model, batch())


def sets_own(self, x):
    self.width = int(x.shape[3])
    return self.child(x) * self.width


def sets_and_clears(self, x):
    self.stack.append(int(x.shape[3]))
    self.notes["wide"] = int(x.shape[3]) > 6
    return self.child(x) * self.stack.pop() + self.notes.pop("wide")


def caches(self, x):
    if getattr(self, "width", None) != int(x.shape[3]):
        self.width = x.shape[3]
        x = self.child(x)
        self.register_buffer("table", torch.arange(self.width), persistent=False)
    else:
        x = self.child(x)
    return x + self.table


def sets_for_a_rare_size(self, x):
    self.large = int(x.shape[2]) > 10
    return self.child(x) + self.large


@pytest.mark.parametrize("forward", [sets_own, sets_and_clears, caches, sets_for_a_rare_size])
def test_an_attribute_that_is_set_before_a_meeting_stays_the_images_own(forward):
    model = Model(forward, child=conv(), stack=[], notes={}, large=False)
    adapted = adapt(model)
    for sizes in (SIZES, [(11, 5), (4, 5), (3, 7)]):
        assert_as_alone(adapted, model, batch(sizes))
        assert packed(adapted) == {"child"}


def test_attributes_pass_between_a_parent_and_its_child():
    def tells(self, x):
        self.child.width = int(x.shape[3])
        return self.child(x)

    def keeps(self, x):
        self.size, self.pooled = x.shape[3], x.mean((2, 3), keepdim=True)
        return self.conv(x)

    def asks(self, x):
        return self.child(ramp(x)) * self.child.size + self.child.pooled

    told = Model(lambda self, x: self.conv(x) * self.width, conv=conv())
    for model in (Model(tells, child=told), Model(asks, child=Model(keeps, conv=conv()))):
        adapted = adapt(model)
        for sizes in ([(4, 5)] * 2, SIZES):
            assert_as_alone(adapted, model, batch(sizes))
        assert packed(adapted) == {"child.conv"}


def test_what_one_image_changes_for_good_does_not_reach_the_others():
    def shrinks(self, x):
        self.window = min(self.window, int(x.shape[2]))
        return self.child(x) * self.window

    model, x = Model(shrinks, child=conv(), window=6), batch()
    expected = [copy.deepcopy(model)(image[None])[0] for image in x]
    for ours, alone in zip(adapt(model)(x), expected):
        assert_close(ours, alone)


WIDTH = None
CURRENT = contextvars.ContextVar("current")


def through_a_global(self, x):
    global WIDTH
    WIDTH = int(x.shape[3])
    return self.child(x) * WIDTH


def test_a_model_with_global_state_runs_one_image_after_the_other():
    model = Model(through_a_global, child=conv())
    adapted = adapt(model)
    for sizes in ([(5, 5)] * 2, [(5, 5), (6, 5)], SIZES):
        assert_as_alone(adapted, model, batch(sizes))
    assert "global state" in reason(adapted, "")
    with pytest.raises(NotImplementedError, match=r"cannot span the batch.*global state"):
        adapt(Model(through_a_global, child=nn.BatchNorm2d(3).double()))(batch())


def test_each_image_has_its_own_context_variables():
    def forward(self, x):
        CURRENT.set(int(x.shape[3]))
        return self.child(x) + CURRENT.get()

    model = Model(forward, child=Model(lambda self, x: self.conv(x) * CURRENT.get(), conv=conv()))
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    assert packed(adapted) == {"child.conv"}


def writes_after(self, x):
    x = ramp(x)
    y = self.child(x)
    first, second = y if isinstance(y, tuple) else (y, y * 1)
    first.mul_(3)
    return x + first + second.sin()


def twice(y):
    return y, y


def with_view(y):
    return y, y[:, :1]


SHARING = {
    "writes to its argument": (lambda self, x: x.mul_(2) + 1, True),
    "returns the argument that it wrote to": (lambda self, x: x.mul_(2), True),
    "returns its argument": (lambda self, x: x, True),
    "returns one tensor twice": (lambda self, x: twice(x * 2), True),
    "returns the same for every image": (lambda self, x: torch.ones(3, 1, 1).double(), True),
    "returns a view of its argument": (lambda self, x: x[:, :1], False),
    "returns a tensor and its view": (lambda self, x: with_view(x * 2), False),
}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writes_go_where_they_would_alone(name, mode):
    function, runs_packed = SHARING[name]
    model, x = Model(writes_after, child=Model(function)), batch()
    adapted = adapt(model)
    with mode():
        for _ in range(2):
            assert_as_alone(adapted, model, x)
    assert packed(adapted) == ({"child"} if runs_packed else set())


def test_a_write_reaches_an_argument_that_shares_memory_and_a_list():
    def forward(self, x):
        x, found = ramp(x), []
        y = self.writer(x, x[:, :1])
        self.lister(y, found)
        return found[0] + x

    writer = Model(lambda self, x, part: x.mul_(2) + part)
    model = Model(forward, writer=writer, lister=Model(lambda self, x, to: to.append(x * 2)))
    assert_as_alone(adapt(model), model, batch())


@pytest.mark.parametrize("function", [lambda x: x, ramp], ids=["packed", "per image"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_tensors_are_written_to_once(function, mode):
    adapted = adapt(lambda x, t: function(x.mul_(2)) * t.add_(1), split="t")
    with mode():
        x, t = batch(), torch.zeros(COUNT, 1, 1, 1)
        before = x.clone()
        adapted(x, t)
    assert torch.equal(x, before * 2) and t.flatten().tolist() == [1] * COUNT


def test_a_shared_argument_is_the_callers_own():
    def function(x, total, log, array, options):
        total += 1
        array += 1
        options.calls += 1
        log.append(0)
        return x

    total, log, array, options = torch.zeros(()), [], np.zeros(()), SimpleNamespace(calls=0)
    adapt(function)(batch(), total, log, array, options)
    assert total == len(log) == array == options.calls == COUNT


def test_hooks_fire_once_packed_and_once_for_each_image_otherwise():
    model, seen, counts = around(nn.Sequential(conv())), [], {"root": 0}

    def count(*_):
        counts["root"] += 1

    model.register_forward_pre_hook(count)
    model.child[0].register_forward_hook(lambda _, __, y: seen.append(y) or y * 2)
    adapted = adapt(model)
    adapted(batch())
    assert [type(y) for y in seen] == [RaggedBatch] and counts == {"root": COUNT}
    model.child.register_forward_hook(lambda _, __, y: seen.append(y.detach()))
    adapted(batch())
    assert [len(y) for y in seen] == [COUNT] * 3
    model.child.register_forward_hook(lambda _, __, y: y - y.mean())
    assert_as_alone(adapted, model, batch())


@pytest.mark.parametrize("holder", ["attribute", "closure"])
def test_a_parent_may_read_what_a_hook_kept(holder):
    kept = {}

    def forward(self, x):
        y = self.last(self.first(ramp(x)))
        return y + self.kept["first"]

    def with_closure(self, x):
        return self.last(self.first(ramp(x))) + kept["first"]

    members = {"kept": kept} if holder == "attribute" else {}
    model = Model(forward if members else with_closure, first=conv(), last=conv(), **members)
    model.first.register_forward_hook(lambda _, __, y: kept.update(first=y))
    adapted = adapt(model)
    for _ in range(2):
        assert_as_alone(adapted, model, batch())
    assert packed(adapted) == {"last"}


def test_weights_that_a_hook_computes():
    with pytest.warns(FutureWarning):
        child = nn.utils.weight_norm(conv())
    model = around(nn.Sequential(child, nn.utils.parametrizations.weight_norm(conv())))
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    assert packed(adapted) == {"child"}


def spanning(norm, parts):
    """A copy of the norm, and each [1, C, ...] part as it normalizes them all."""
    reference = nn.BatchNorm1d(norm.num_features, momentum=norm.momentum).double()
    reference.load_state_dict(norm.state_dict())
    lines = [part.reshape(1, part.shape[1], -1) for part in parts]
    joined = reference(torch.cat(lines, 2)).split([line.shape[2] for line in lines], 2)
    return reference, [own.reshape(part.shape) for own, part in zip(joined, parts)]


class OwnNorm(nn.BatchNorm2d):
    def forward(self, x):
        int(x.shape[2])
        return super().forward(x)


NORMS = {
    "2-D": (nn.BatchNorm2d, lambda x: x),
    "1-D over tokens": (nn.BatchNorm1d, lambda x: x.flatten(2)),
    "1-D over one row for each image": (nn.BatchNorm1d, lambda x: x.mean((2, 3))),
    "3-D": (nn.BatchNorm3d, lambda x: x.unsqueeze(2)),
    "one that cannot run packed": (OwnNorm, lambda x: x),
}


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_spans_the_batch_and_updates_once(name, momentum):
    kind, shaped = NORMS[name]
    norm = kind(3, momentum=momentum).double()
    nn.init.normal_(norm.weight)
    model = Model(lambda self, x: self.norm(shaped(ramp(x))), norm=norm)
    adapted = adapt(model)
    for sizes in (SIZES, [(5, 5)] * 3):
        x = batch(sizes).requires_grad_()
        reference, expected = spanning(norm, [shaped(ramp(image[None])) for image in x])
        result = adapted(x)
        for ours, theirs in zip(result, expected):
            assert_close(ours, theirs[0])
        torch.testing.assert_close(
            norm.state_dict(), reference.state_dict(), rtol=1e-11, atol=1e-13
        )
        ours = torch.autograd.grad(sum(y.sin().sum() for y in result), [x, norm.weight])
        theirs = torch.autograd.grad(sum(y.sin().sum() for y in expected), [x, reference.weight])
        assert_close(ours[0].values(), theirs[0].values(), 1e-9)
        assert_close(ours[1], theirs[1])


def test_batch_norm_as_a_function_spans_the_batch():
    x = batch()
    result = adapt(lambda x: F.batch_norm(ramp(x), None, None, training=True))(x)
    expected = spanning(nn.BatchNorm2d(3), [ramp(image[None]) for image in x])[1]
    for ours, theirs in zip(result, expected):
        assert_close(ours, theirs[0])


def detour(self, x):
    if int(x.shape[3]) < 6:
        x = self.extra(x)
    return self.norm(x)


def detours_in_a_loop(self, x):
    for block in self.blocks:
        x = block(x)
    return x


def detours_in_one_loop(self, x):
    for place, block in enumerate(self.blocks):
        x = block.extra(x) if int(x.shape[3]) < 6 and place else x
        x = block.norm(x)
        x = block.extra(x) if int(x.shape[3]) > 6 and not place else x
    return x


@pytest.mark.parametrize("forward", [detours_in_a_loop, detours_in_one_loop])
def test_batch_norm_waits_for_the_images_that_took_a_detour(forward):
    def block():
        return Model(detour, norm=nn.BatchNorm2d(3), extra=nn.Sequential(nn.BatchNorm2d(3)))

    model = Model(forward, blocks=nn.ModuleList([block(), block()])).double()
    adapt(model)(batch())
    counts = [int(m.num_batches_tracked) for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
    assert counts == [1] * 4
