"""The models that are timed, and a step of inference or training on one of them."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks import rivals
from benchmarks.measure import Step, check, error
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes, Workload
from examples.unet import UNet

INFERENCE, TRAINING = MODES = "inference", "training"


class ConvReluPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.relu = nn.ReLU()
        self.head = nn.Linear(16, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.relu(self.conv(images)).mean([2, 3]))


def _torchvision(name: str) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import torchvision  # Here, so that the rows which need none run without it.

        return torchvision.models.get_model(name)

    return make


# With the most images that two CPU cores have time for.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "conv-ReLU-pool": (ConvReluPool, 8),
    "ResNet-18": (_torchvision("resnet18"), 32),
    "ResNet-50": (_torchvision("resnet50"), 4),
    "MobileNetV3": (_torchvision("mobilenet_v3_large"), 8),
    "U-Net": (UNet, 4),
}

# Only against the inference engines.
_OTHERS = {
    "MobileNetV2": "mobilenet_v2",
    "EfficientNet-B0": "efficientnet_b0",
    "ConvNeXt-T": "convnext_tiny",
}


def affordable(name: str, workload: Workload, settings: Settings) -> Workload:
    most = NETWORKS[name][1]
    fits = settings.cuda or settings.long or workload.count <= most
    return workload if fits else workload.but(count=most)


def build(name: str, settings: Settings) -> nn.Module:
    """With random weights, and batch norm statistics under which the signal does not die out."""
    torch.manual_seed(0)
    make = NETWORKS[name][0] if name in NETWORKS else _torchvision(_OTHERS[name])
    model = make().to(settings.device).to(memory_format=torch.channels_last)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        # With no bias, a deep random model magnifies rounding until it looks like a bug.
        nn.init.ones_(norm.bias)
        norm.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 96, 96, device=settings.device))
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def inputs(rival: str, sizes: Sizes, settings: Settings) -> list[Tensor]:
    values = rivals.packed_noise(sizes, 3, settings.device, torch.float32)
    return rivals.arrange(rival, values, sizes)


def autocast(settings: Settings) -> torch.autocast:
    if settings.dtype == torch.float32:
        return torch.autocast(settings.device.type, enabled=False)
    return torch.autocast(settings.device.type, settings.dtype)


def _infer(model: nn.Module, batches: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [model(batch) for batch in batches]


def _backpropagate(model: nn.Module, batch: Tensor) -> None:
    output = model(batch)
    with torch.autocast(batch.device.type, enabled=False):
        # A sum, so that a loop's gradients add up to a batch's.
        (output.float().square().sum() / 1024).backward()


def _take_gradients(model: nn.Module) -> list[Tensor]:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    return gradients


def model_step(model: nn.Module, mode: str, rival: str, sizes: Sizes, settings: Settings) -> Step:
    """Training is forward, loss and backward; an optimizer would add the same to every rival."""
    batches = inputs(rival, sizes, settings)
    # Alone, an image that shrinks to one pixel cannot train a batch norm, so the loop freezes it.
    frozen = (sizes.max(1) <= 32).tolist() if rival == "loop" else [False]
    ordered = sorted(zip(frozen, batches), key=lambda pair: pair[0])
    model.train(mode == TRAINING)

    def step() -> list[Tensor]:
        with autocast(settings):
            if mode == INFERENCE:
                return _infer(model, batches)
            for freeze, batch in ordered:
                if freeze and model.training:
                    model.eval()
                _backpropagate(model, batch)
        return _take_gradients(model)

    return step


@contextlib.contextmanager
def _true_float32() -> Iterator[None]:
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = previous


def check_model(
    variants: list[nn.Module], model: nn.Module, mode: str, sizes: Sizes, settings: Settings
) -> float:
    """Compares each variant on a ragged batch with the model on each image alone, in float32.

    For training it takes three images and freezes batch norm, so that a loop can be the reference.
    """
    sizes = sizes[:3] if mode == TRAINING else sizes

    def outputs(model: nn.Module, rival: str) -> list[Tensor]:
        return rivals.each_image(_infer(model.eval(), inputs(rival, sizes, settings)))

    def gradients(model: nn.Module, rival: str) -> list[Tensor]:
        for batch in inputs(rival, sizes, settings):
            _backpropagate(model.eval(), batch)
        return _take_gradients(model)

    with _true_float32():
        # Rounding moves values across a ReLU's kink. That changes even PyTorch's own gradients by
        # up to 2% in float32, and in 16 bits by too much to check.
        if mode == TRAINING:
            expected = gradients(model, "loop")
            for variant in variants:
                check(gradients(variant, "ragged"), expected, 5e-2)
        expected = outputs(model, "loop")
    tolerance = 1e-3
    with autocast(settings):
        if settings.cuda or settings.dtype != torch.float32:
            # What fewer bits cost depends on the model: allow a few times PyTorch's own error.
            tolerance += 4 * error(outputs(model, "loop"), expected)
        return max(check(outputs(variant, "ragged"), expected, tolerance) for variant in variants)
