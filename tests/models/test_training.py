"""Training as people do it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from alone import SIZES, assert_gradients_close, batch, check_alone
from distributed import distributed_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

from oracle import assert_close


def classifier(norm=lambda: nn.GroupNorm(2, 8)):
    layers = nn.Conv2d(4, 8, 3, padding=1), norm(), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.Tanh()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_gradient_scaler(backend, dtype):
    model = classifier(lambda: nn.BatchNorm2d(8)).to(backend.device)
    x, labels = (
        batch(dtype=torch.float32).to(backend.device),
        torch.arange(3, device=backend.device),
    )
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), 0.03),
        torch.GradScaler(backend.device, 256),
    )
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        with torch.autocast(backend.device, dtype):
            logits = model(x)
            losses.append(F.cross_entropy(logits, labels))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert logits.dtype == dtype
    assert losses[-1] < losses[0] / 2


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.net, self.reentrant = classifier(), reentrant

    def forward(self, x):
        run = partial(checkpoint, use_reentrant=self.reentrant)
        x = run(lambda x: (y := self.net[:3](x)) - y.mean((2, 3), keepdim=True), x)
        return run(self.net[3:], x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant):
    model, x = Checkpointed(reentrant).double(), batch().requires_grad_()
    twin = copy.deepcopy(model)
    model(x).square().sum().backward()
    for image, grad in zip(x.detach(), x.grad):
        twin(alone := image[None].requires_grad_()).square().sum().backward()
        assert_close(grad, alone.grad[0])
    assert_gradients_close(gradients(model), gradients(twin))


def test_checkpoint_of_an_input_without_a_gradient():
    conv, scale, x = nn.Conv2d(4, 4, 3).double(), torch.ones(4, 1, 1).requires_grad_(), batch()
    checkpoint(lambda x: conv(x).sum() + (x * scale).sum(), x, use_reentrant=False).backward()
    assert_close(scale.grad.flatten(), x.values().sum(0))


def test_grad_cam():
    model, kept = classifier().double(), {}
    model[3].register_forward_hook(lambda _, __, output: kept.update(features=output))
    model[3].register_full_backward_hook(lambda _, __, grads: kept.update(grad=grads[0]))

    def cam(x):
        model(x)[:, 1].sum().backward()
        return (kept["grad"].mean((2, 3), keepdim=True) * kept["features"]).sum(1).detach()

    check_alone(cam, batch())


class LayerNorm2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        centred = x - x.mean(1, keepdim=True)
        scale = (centred.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(centred * scale, scale, weight)
        return weight.view(1, -1, 1, 1) * centred * scale

    @staticmethod
    def backward(ctx, grad):
        y, scale, weight = ctx.saved_tensors
        g = grad * weight.view(1, -1, 1, 1)
        slope = g - y * (g * y).mean(1, keepdim=True) - g.mean(1, keepdim=True)
        return scale * slope, (grad * y).sum(dim=3).sum(dim=2).sum(dim=0)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.conv = nn.Parameter(torch.randn(4)), nn.Conv2d(4, 2, 3)

    def forward(self, x):
        return self.conv(LayerNorm2d.apply(x, self.weight))


def test_a_users_function():
    check_alone(HandWritten(), batch())


class ScaledByOutput(torch.autograd.Function):
    """Its backward reduces a saved output before anything else meets it."""

    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y, x * 2

    @staticmethod
    def backward(ctx, grad, other):
        (y,) = ctx.saved_tensors
        return grad * y * y.flatten(1).mean(1).view(-1, 1, 1, 1) + other


def test_a_users_function_that_saves_its_output():
    check_alone(ScaledByOutput.apply, batch())


def test_gradient_penalty(backend):
    class Penalty(nn.Module):
        def __init__(self):
            super().__init__()
            self.critic = classifier()

        def forward(self, x):
            (slope,) = torch.autograd.grad(self.critic(x).sum(), x, create_graph=True)
            return (slope.reshape(len(x), -1).norm(2, dim=1) - 1).square()

    check_alone(Penalty(), batch(), device=backend.device, tolerance=1e-9)


def test_forward_mode_is_refused():
    with pytest.raises(RuntimeError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        F.conv2d(batch(), torch.ones(1, 4, 1, 1).double())


def test_sync_batch_norm_is_refused_across_processes_and_works_in_one():
    from torch.nn.modules._functions import SyncBatchNorm

    x, norm = batch(), nn.SyncBatchNorm(4).double()
    assert_close(norm(x).values(), nn.BatchNorm2d(4).double()(x).values())
    with pytest.raises(NotImplementedError, match="SyncBatchNorm cannot train"):
        SyncBatchNorm.apply(x, norm.weight, norm.bias, None, None, 1e-5, 0.1, None, 2)


RANK_SIZES = [SIZES, [(3, 11), (6, 2)]]


def test_distributed_data_parallel(tmp_path):
    model, batches = classifier().double(), [batch(sizes) for sizes in RANK_SIZES]
    for image in (image for x in batches for image in x):
        (model(image[None]).square().sum() / 2).backward()
    for grads in distributed_gradients(model, batches, tmp_path):
        assert_gradients_close(grads, gradients(model))


@pytest.mark.filterwarnings("ignore")
def test_lightning_step():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, sample, _):
            loss = F.cross_entropy(self.net(sample[0]), sample[1])
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    model, x, labels = classifier(), batch(dtype=torch.float32), torch.arange(3)
    twin = copy.deepcopy(model).double()
    F.cross_entropy(torch.cat([twin(image[None].double()) for image in x]), labels).backward()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader([(x, labels)], batch_size=None)
    lightning.Trainer(max_steps=1, accelerator="cpu", **quiet).fit(Task(model), loader)
    for stepped, start in zip(model.parameters(), twin.parameters()):
        assert_close(stepped, start - start.grad)
