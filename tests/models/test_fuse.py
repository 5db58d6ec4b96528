import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from alone import batch, leaves
from torch import nn
from zoo import PHOTO_SIZES, build, enliven

import torchragged
from oracle import assert_close
from torchragged.nn.layers import PooledConv2d


def check_fused(model, device="cpu", sizes=PHOTO_SIZES):
    model, x = enliven(model).double(), batch(sizes, 3)
    before = copy.deepcopy(model.state_dict())
    fused = torchragged.fuse(model)
    with torch.no_grad():
        outputs = leaves(copy.deepcopy(fused).to(device)(x.to(device, copy=True)))
        for index, image in enumerate(x):
            expected = leaves(model(image[None].clone()))
            dense = leaves(fused(image[None].clone()))
            for ragged, plain, wanted in zip(outputs, dense, expected, strict=True):
                assert_close(ragged[index][None], wanted, 1e-9)
                assert_close(plain, wanted, 1e-9)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return fused


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(
    ("name", "residuals"),
    [
        ("torchvision/resnet18", 8),
        ("torchvision/resnet50", 16),
        ("torchvision/mobilenet_v2", 10),
        ("torchvision/mobilenet_v3_small", 6),
        ("timm/resnet18", 8),
        ("timm/resnet10t", 4),
        ("timm/mobilenetv2_050", 10),
        ("timm/mobilenetv3_small_050", 7),
    ],
)
def test_resnets_and_mobilenets_fuse_whole(name, residuals):
    fused = check_fused(build(name))
    calls = [node for node in fused.graph.nodes if node.op.startswith("call")]
    assert not {F.batch_norm, F.relu, F.relu6} & {node.target for node in calls}
    assert count(fused, nn.BatchNorm2d) == 0
    assert count(fused, PooledConv2d) == 1
    assert sum(node.op == "call_module" and len(node.args) == 2 for node in calls) == residuals


@pytest.mark.parametrize(
    "name",
    [
        "torchvision/lraspp_mobilenet_v3_large",
        "timm/tf_mobilenetv3_small_075",
        "timm/convnext_atto",
    ],
)
def test_other_models_keep_their_outputs(name):
    check_fused(build(name))


def test_a_unet_fuses_whole():
    fused = check_fused(build("smp/Unet"), sizes=[(32, 64), (64, 32)])
    assert count(fused, torchragged.nn.Conv2d) == 30
    assert count(fused, nn.BatchNorm2d) == 0


def test_convolution_activation_and_pooling_are_one_kernel(backend):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    fused = check_fused(model, backend.device, [(9, 4), (30, 17)]).to(backend.device)
    x = batch(channels=3).to(backend.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(x)
    ops = [event.name for event in profile.events() if event.name.startswith("torchragged")]
    assert ops == ["torchragged::conv2d_avg_pool"]


def test_a_fused_model_has_input_gradients_and_pickles():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1)).double()
    x = batch(channels=3).requires_grad_()
    fused = pickle.loads(pickle.dumps(torchragged.fuse(model)))
    grads = [torch.autograd.grad(net(x).sum(), x)[0].values() for net in (fused, model)]
    assert_close(*grads)


def test_norms_take_their_activation():
    model = nn.Sequential(nn.GroupNorm(1, 3), nn.GELU(), nn.InstanceNorm2d(3), nn.ReLU(True))
    fused = check_fused(model)
    assert [layer.activation for layer in fused.children()] == ["gelu", "relu"]


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.other, self.norm = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        self.stack = nn.Sequential(
            nn.Conv2d(3, 3, 3, padding="same", padding_mode="reflect"), nn.BatchNorm2d(3)
        )
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def output_used_twice(m, x):
    return m.norm(y := m.conv(x)), y


def input_changed_before_the_sum(m, x):
    y = m.conv(x)
    return y + m.other(x.relu_())


def sum_written_into_the_residual(m, x):
    skip = kept = x * 2
    skip += m.conv(x)
    return kept, skip.relu()


def shared_layers(m, x):
    return m.norm(m.conv(m.conv(x).relu())) + m.norm(x)


def broadcast_residual(m, x):
    return F.gelu(m.conv(x) + x.mean((2, 3), keepdim=True)), F.gelu(m.other(x), approximate="tanh")


def branches_and_reaches_inside(m, x):
    return m.stack(x) + m.stack[0](x) if x.dim() == 4 else x


def runs_the_children_of_a_child(m, x):
    for layer in m.stack.children():
        x = layer(x)
    return m.stack(x) if isinstance(m.stack, nn.Sequential) else x


def adds_to_a_copy_of_a_size(m, x):
    channels = more = x.shape[1]
    more += 1
    return m.conv(x).relu() * channels + more


def writes_to_a_new_tensor(m, x):
    total = torch.zeros(3, dtype=torch.float64)
    total += m.norm.running_var
    return m.conv(x).relu() * total.view(3, 1, 1)


def asks_for_a_type_in_a_helper(m, x):
    return m.conv(x).relu() * (2 if isinstance(x, torch.Tensor) else 3)


def raises_to_a_power_in_place(m, x):
    y = kept = m.conv(x).relu()
    y **= 2
    return kept


@pytest.mark.parametrize(
    "body",
    [
        output_used_twice,
        input_changed_before_the_sum,
        sum_written_into_the_residual,
        shared_layers,
        broadcast_residual,
        branches_and_reaches_inside,
        runs_the_children_of_a_child,
        adds_to_a_copy_of_a_size,
        writes_to_a_new_tensor,
        asks_for_a_type_in_a_helper,
        raises_to_a_power_in_place,
    ],
)
def test_awkward_models_keep_their_outputs(body):
    check_fused(Custom(body))


def test_fused_parts_of_an_untraceable_model_pickle_convert_and_compile():
    model, x = enliven(Custom(branches_and_reaches_inside)), batch(channels=3)
    fused = pickle.loads(pickle.dumps(torchragged.fuse(model))).double()
    assert count(fused.stack.forward, torchragged.nn.Conv2d) == 1
    expected = model.double()(x).values()
    assert_close(fused(x).values(), expected, 1e-5)  # The weights were folded in float32.
    assert_close(torch.compile(fused, backend="eager", fullgraph=True)(x).values(), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:input's size")
def test_instance_norm_follows_the_channels_of_its_input():
    check_fused(nn.Sequential(nn.Conv2d(3, 6, 1), nn.InstanceNorm2d(3), nn.ReLU()))


def test_hooks_and_optional_arguments_survive():
    class Optional(nn.Sequential):
        def forward(self, x, scale=None):
            return super().forward(x) * (2 if scale is None else scale)

    model = Optional(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()))
    model[0][1].register_forward_hook(lambda _, __, output: output + 1)
    check_fused(model)
