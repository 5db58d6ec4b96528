"""Arguments, results and errors, and the life of an adapted module."""

import copy
import dataclasses
import gc
import io
import pickle
import threading
import warnings
from collections import OrderedDict, namedtuple

import greenlet
import pytest
import torch
from distributed import distributed_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

from adapting import SIZES, Model, around, assert_as_alone, batch, conv, packed, ramp, reason
from oracle import assert_close
from torchragged import RaggedBatch, adapt, per_image

COUNT = len(SIZES)
pytestmark = pytest.mark.filterwarnings("error:torchragged")
either_way = pytest.mark.parametrize("inner", [torch.clone, ramp], ids=["packed", "per image"])


def test_it_is_the_same_model():
    model = around(nn.Sequential(conv(), nn.BatchNorm2d(3)))
    model.scale, model.note = nn.Parameter(torch.ones(1)), "a note"
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    adapted = adapt(model)
    assert list(adapted.state_dict()) == list(model.state_dict())
    assert list(nn.Sequential(adapted).state_dict()) == list(nn.Sequential(model).state_dict())
    for members in (nn.Module.named_parameters, nn.Module.named_buffers):
        assert [(k, id(x)) for k, x in members(adapted)] == [(k, id(x)) for k, x in members(model)]
    assert adapted.eval().double() is adapted and not (model.training or adapted.training)
    assert model.unsaved.dtype == torch.float64 and adapted.note == "a note"
    adapted.note, adapted.head = "another", nn.Identity()
    assert model.note == "another" and model.head is adapted.head
    for holder in (adapted, nn.Sequential(adapted)):
        before = model.scale.item()
        holder.load_state_dict({k: x + 1 for k, x in holder.state_dict().items()})
        assert model.scale == before + 1


def test_a_call_leaves_no_mark_on_the_model_or_on_torch():
    model = around(conv())
    before = [dict(vars(owner)) for owner in (*model.modules(), nn.Module, nn.Conv2d)]
    adapt(model)(batch())
    assert [dict(vars(owner)) for owner in (*model.modules(), nn.Module, nn.Conv2d)] == before


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_weights_of_its_own(copier):
    model = around(conv())
    adapted = adapt(model)
    adapted(batch())
    twin, twin_model = copier((adapted, model))
    nn.init.normal_(twin.child.weight)
    assert not torch.equal(twin.child.weight, model.child.weight)
    assert_as_alone(twin, twin_model, batch())
    assert packed(twin) == {"child"}


def test_a_function_pickles():
    adapted = pickle.loads(pickle.dumps(adapt(ramp)))
    assert adapted.__name__ == "ramp"
    assert_as_alone(adapted, ramp, batch())


def test_a_dense_batch_goes_straight_to_the_model():
    model, x = around(conv()), torch.randn(2, 3, 4, 5).double()
    assert torch.equal(adapt(model)(x), model(x))


def conditioned(inner):
    def function(x, steps, table, extra=None):
        scale = steps.view(-1, 1, 1, 1) + table.sum()
        return inner(x) * scale + (0 if extra is None else extra["shift"].view(-1, 1, 1, 1))

    return function


@either_way
def test_named_arguments_are_split_or_shared_by_keyword_or_position(inner):
    function, x = conditioned(inner), batch()
    steps, table, shift = torch.randn(3, COUNT).double()
    for names in ({"split": ["steps", "extra"], "shared": "table"}, {"split": (1, 3), "shared": 2}):
        adapted = adapt(function, **names)
        extra = {"shift": shift}
        for y in adapted(x, steps, table, extra), adapted(x, table=table, steps=steps, extra=extra):
            for k, image in enumerate(x):
                alone = function(image[None], steps[k], table, {"shift": shift[k]})
                assert_close(y[k], alone[0])
        adapted(x, steps, table, None)


@either_way
def test_an_unnamed_argument_of_the_batchs_length_is_split_with_one_warning(inner):
    function = conditioned(inner)
    adapted, table = adapt(function), torch.randn(2).double()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for sizes in (SIZES[:1], SIZES, SIZES, SIZES[:2]):  # At last the table has its length too.
            steps = torch.randn(len(sizes)).double()
            assert_as_alone(adapted, function, batch(sizes), {"steps": steps}, table=table)
    (warning,) = caught
    assert "torchragged" in str(warning.message) and "'steps'" in str(warning.message)


def test_a_list_is_split_into_lists_of_one():
    adapted = adapt(lambda x, prompts: x * len(prompts[0]) * len(prompts), split="prompts")
    x = batch()
    for k, image in enumerate(adapted(x, ["a" * k for k in range(COUNT)])):
        assert torch.equal(image, x[k] * k)


@either_way
def test_further_batches_may_be_nested(inner):
    x = batch()
    y = adapt(lambda pair, more: inner(pair[0]) * pair[1].unsqueeze(1) + more["x"])(
        (x, x[:, 0]), {"x": x}
    )
    for ours, image in zip(y, x):
        assert_close(ours, inner(image) * image[0] + image)


def test_bad_options_and_arguments_are_named():
    function, x = conditioned(ramp), batch()
    with pytest.raises(ValueError, match="split names 'step', but the arguments are"):
        adapt(function, split="step")
    with pytest.raises(ValueError, match="both split and shared name 'steps'"):
        adapt(function, split="steps", shared=1)
    with pytest.raises(TypeError, match="ragged must be"):
        adapt(function, ragged="yes")
    with pytest.raises(TypeError, match="a module or a function, not a int"):
        adapt(3)
    with pytest.raises(ValueError, match=r"'steps', which needs an entry for each of 4.*has 3"):
        adapt(function, split="steps")(x, torch.ones(3), torch.ones(1))
    with pytest.raises(ValueError, match="shared names 'x', which holds a RaggedBatch"):
        adapt(function, shared="x")(x, None, None)
    with pytest.raises(ValueError, match=r"differ in length: \[2, 4\]"):
        adapt(torch.add)(x, x[:2])
    with pytest.raises(RuntimeError, match="lazy module 'child' has no weights"):
        adapt(around(nn.LazyConv2d(3, 1)))(x)


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Output:
    maps: list
    nothing: None = None


@either_way
def test_results_keep_their_structure(inner):
    def function(x):
        x = inner(x)
        rows = x.mean((2, 3))
        return Pair(OrderedDict(rows=rows, best=rows.max(1)), Output([x, x.flatten(2).mT]))

    adapted = adapt(function)
    y = assert_as_alone(adapted, function, batch())
    assert packed(adapted) == (set() if inner is ramp else {""})
    assert type(y.first["rows"]) is torch.Tensor and y.second.nothing is None
    assert y.second.maps[0].image_sizes.tolist() == [list(size) for size in SIZES]
    assert y.second.maps[1].shape[2] == 3


@either_way
def test_what_is_no_batch_comes_as_a_list(inner):
    x = batch()
    y = adapt(lambda x: ([{"x": inner(x)}], x.shape[3], "name", x.transpose(0, 1), [x]))(x)
    assert [entry["x"].shape[2:] for entry in y[0]] == SIZES
    assert y[1:3] == ([width for _, width in SIZES], "name")
    assert [own.shape[:2] for own in y[3]] == [(3, 1)] * COUNT
    assert len(y[4]) == 1 and torch.equal(y[4][0], x)


@either_way
def test_result_types_stay_as_the_first_batch_set_them(inner):
    def function(x):
        x = inner(x)
        return x, x.flatten(2).mT, x.mean((2, 3), keepdim=True), x.mean((2, 3))

    def are_ragged(adapted, sizes):
        y = assert_as_alone(adapted, function, batch(sizes))
        return [isinstance(part, RaggedBatch) for part in y]

    equal, adapted = [(5, 5)] * 2, adapt(function)
    for sizes in (SIZES, equal, SIZES[:1], SIZES):
        assert are_ragged(adapted, sizes) == [True, True, False, False]
    for first in (equal, SIZES[:1]):
        adapted, looped = adapt(function), per_image(function)(batch(first))
        for sizes in (first, SIZES, equal):
            assert are_ragged(adapted, sizes) == [isinstance(y, RaggedBatch) for y in looped]
        assert adapted(batch())[1].shape[2] == 3


@either_way
def test_an_option_overrides_the_result_types(inner):
    x = batch([(5, 5)] * 2)
    assert adapt(inner, ragged=False)(x).shape == (2, 3, 5, 5)
    assert adapt(inner, ragged=-1)(x).image_sizes.tolist() == [[5], [5]]
    with pytest.raises(RuntimeError, match=r"image 1 is \[1, 3, 8, 5\].*ragged="):
        adapt(inner, ragged=False)(batch())


def images_alive():
    gc.collect()
    return [
        x for x in gc.get_objects() if issubclass(type(x), greenlet.greenlet) and x.parent and x
    ]


@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("key"), KeyboardInterrupt()])
def test_an_error_names_its_image_and_leaves_nothing_behind(error):
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            x = self.first(ramp(x))
            if x.shape[2] == 3:
                raise copy.copy(error)
            return self.second(x)

    model = Model(forward, first=conv(), second=conv())
    adapted = adapt(model)
    for _ in range(2):
        with pytest.raises(type(error), match="image 2" if error.args else None) as caught:
            adapted(batch([(5, 5), (6, 4), (3, 9), (7, 7)]))
        assert isinstance(error, ValueError) or caught.value.args == error.args
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        assert not images_alive() and "_compiled_call_impl" not in vars(model.first)
        assert_as_alone(adapted, model, batch())
        assert packed(adapted) == {"first", "second"}


@pytest.mark.parametrize("sizes", [[(6, 6), (2, 7), (8, 9)], [(2, 7)]])
def test_an_image_that_a_packed_child_cannot_take_is_named(sizes):
    model = nn.Sequential(nn.Conv2d(3, 3, 3)).double()
    adapted = adapt(model)
    for _ in range(5):
        with pytest.raises(RuntimeError, match=f"^image {sizes.index((2, 7))}: .*Kernel size"):
            adapted(batch(sizes))
    adapted(batch())
    assert packed(adapted) == {""}


def test_each_image_keeps_its_own_grad_mode_and_autocast():
    def forward(self, x):
        with torch.set_grad_enabled(int(x.shape[3]) > 5):
            y = self.first(x)
        with torch.autocast("cpu", enabled=True):
            low = self.second(x)
        assert low.dtype == torch.bfloat16
        with torch.inference_mode():
            frozen = self.third(x)
        return self.last(x + y + frozen.clone()), low.detach()

    model = Model(forward, first=conv(), second=conv(), third=conv(), last=conv()).float()
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch(dtype=torch.float32))
    assert packed(adapted) == {"second", "third", "last"}


def test_a_setting_that_cannot_be_swapped_does_not_leak():
    def forward(self, x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return self.child(ramp(x))

    model = Model(forward, child=conv())
    assert_as_alone(adapt(model), model, batch())
    assert torch.backends.cuda.flash_sdp_enabled()


def test_under_autocast():
    model = around(nn.Sequential(conv(), nn.GELU(), conv())).float()
    adapted, x = adapt(model), batch(dtype=torch.float32)
    with torch.autocast("cpu"):
        y = adapted(x)
    assert y.dtype == torch.bfloat16 and packed(adapted) == {"child"}
    y.float().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    model.zero_grad()
    under = torch.autocast("cpu")
    assert_as_alone(under(adapted), Model(lambda self, x: under(model)(x)), x, tolerance=1.6e-2)


def test_under_distributed_data_parallel(tmp_path):
    model, batches = around(nn.Sequential(conv(), around(conv()))), [batch(), batch(SIZES[1:])]
    found = distributed_gradients(adapt(model), batches, tmp_path)
    sum(model(image[None]).square().sum() for x in batches for image in x).div(2).backward()
    for grads in found:
        for ours, weight in zip(grads, model.parameters(), strict=True):
            assert_close(ours, weight.grad)


def step(model, function, x):
    model.zero_grad()
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = function(x)
    y.sin().sum().backward()
    return [y.values(), x.grad.values(), *[weight.grad for weight in model.parameters()]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    def forward(self, x):
        x = self.layers(x)
        return ramp(x) if x.shape[2] > 10 else x.cos() if x.shape[2] < 3 else x

    layers = nn.Sequential(conv(), nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU()).double()
    model = around(Model(forward, layers=layers))
    adapted = adapt(model)
    for sizes in (SIZES, [(1, 4), (2, 5)], *[[(11, 4), (12, 5)]] * 4):
        x = batch(sizes)
        found = step(model, lambda x: checkpoint(adapted, x, use_reentrant=reentrant), x)
        for ours, theirs in zip(found, step(model, adapt(model), x)):
            torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)


def checkpointing(reentrant, *layers):
    def region(self, x):
        return self.layers(ramp(x).sin()).sin()

    def forward(self, x):
        if self.reentrant is None:
            return self.last(region(self, x))
        return self.last(checkpoint(region, self, x, use_reentrant=self.reentrant))

    return Model(forward, layers=nn.Sequential(*layers), last=conv(), reentrant=reentrant).double()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_code_that_runs_for_each_image(reentrant):
    model = checkpointing(reentrant, conv(), nn.GELU(), conv())
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    assert packed(adapted) == ({"last"} if reentrant else {"layers", "last"})
    assert not reentrant or "reentrant checkpoint" in reason(adapted, "layers")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_packed_child(reentrant):
    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=reentrant)

    model = around(Model(forward, layers=nn.Sequential(conv(), nn.GELU(), conv())))
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch())
    assert packed(adapted) == {"child"}


def test_batch_norm_and_dropout_in_a_checkpoint_of_each_image():
    model, x = checkpointing(False, conv(), nn.BatchNorm2d(3), nn.Dropout(), conv()), batch()
    reruns = []
    model.layers[0].register_forward_hook(lambda *_: reruns.append(0))
    found = step(model, adapt(model), x)
    assert len(reruns) == 2  # So the packed layers kept nothing.
    model.reentrant = None
    for ours, theirs in zip(found, step(model, adapt(model), x)):
        torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)
    model.reentrant = True
    with pytest.raises(NotImplementedError, match=r"cannot span.*use_reentrant=False"):
        step(model, adapt(model), x)


def test_threads_may_share_a_model():
    def forward(self, x):
        self.width = int(x.shape[3])
        return self.second(self.first(x) * self.width) + self.width

    model = Model(forward, first=conv(), second=conv())
    batches = [batch(SIZES[k:] + SIZES[:k]) for k in range(4)]
    expected = [[model(image[None])[0] for image in x] for x in batches]
    adapters, found = [adapt(model), adapt(model)], {}

    def work(k):
        found[k] = [adapters[k % 2](batches[k]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=[k]) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k, alone in enumerate(expected):
        for result in found[k]:
            for ours, theirs in zip(result, alone):
                assert_close(ours, theirs)


def test_inside_and_around_compiled_code():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = around(conv())
    adapted = adapt(model)
    outer = torch.compile(lambda x: adapted(x.sin()).cos(), backend=backend)
    assert_as_alone(outer, Model(lambda self, x: model(x.sin()).cos()), batch())
    assert len(graphs) == 2 and packed(adapted) == {"child"}
    model = around(torch.compile(nn.Sequential(conv(), nn.GELU()), backend=backend))
    assert_as_alone(adapt(model), model, batch())
    assert len(graphs) > 2


@pytest.mark.parametrize(
    "function",
    [
        torch.fft.fftn,
        lambda x: int(x.shape[2]),
        lambda x: x.shape[2] > 5 or None,
        lambda x: x + torch.ones(9),
        lambda x: x.squeeze(2),
    ],
)
def test_refusals_point_to_adapt(function):
    with pytest.raises(RuntimeError, match=r"torchragged\.adapt\(model\)"):
        function(batch())


def test_per_image_splits_the_arguments_that_it_is_told_to():
    function, x = conditioned(ramp), batch()
    steps, table = torch.randn(2, COUNT).double()
    model = Model(lambda self, *args, **kwargs: function(*args, **kwargs))
    for looped in (per_image(function, split=1), per_image(model, split=["steps"])):
        assert_as_alone(looped, function, x, {"steps": steps}, table=table)
    with pytest.raises(ValueError, match="per_image: split names the argument 'steps'"):
        per_image(function, split="steps")(x, steps[:2], table)


def test_per_image_takes_the_ragged_axes_of_its_result():
    def tokens(x):
        return ramp(x).flatten(2).mT

    y = assert_as_alone(per_image(tokens, ragged=1), tokens, batch())
    assert y.shape[2] == 3 and y.lengths(1).tolist() == [h * w for h, w in SIZES]
    with pytest.raises(ValueError, match="must name dimensions after the first"):
        per_image(tokens, ragged=(0, 1))(batch())
    with pytest.raises(RuntimeError, match="Name the dimensions that differ with ragged="):
        per_image(tokens, ragged=2)(batch())
