"""Public models, small and with weights under which the output depends on the input."""

import torch
from torch import nn

from torchragged import RaggedBatch

PHOTO_SIZES = [(67, 81), (96, 64)]


def enliven(model, sizes=PHOTO_SIZES):
    """Replaces constant initial values, and sets batch norm's statistics from a random batch."""
    for name, parameter in model.named_parameters():
        if parameter.numel() == 1 or parameter.detach().std() == 0:
            centre = 0 if name.endswith("bias") else 0.5
            parameter.data.uniform_(centre - 0.2, centre + 0.2)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    model.eval()
    if norms:
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(torch.randn(4, 3, *sizes[-1]))
        for norm in norms:
            norm.running_var += 0.1 * norm.running_var.mean() + 1e-3
            norm.momentum = 0.1
    return model.eval()


def with_random_norms(model):
    """In eval mode, for a model of any rank and input."""
    for norm in model.modules():
        if "Norm" in type(norm).__name__:
            for tensor in *norm.parameters(), *norm.buffers():
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def never_alone(model, x):
    """Runs a dense batch of one beside its copy. On the CPU, torch 2.14 gets batch norm's gradient
    wrong for a lone image whose pixels then become tokens."""
    return model(x) if isinstance(x, RaggedBatch) else model(torch.cat([x, x]))[: len(x)]


class Pyramid(nn.Module):
    def __init__(self):
        from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

        super().__init__()
        self.stages = nn.ModuleList(
            nn.Conv2d(i, o, 3, 2, 1) for i, o in [(3, 8), (8, 16), (16, 24)]
        )
        self.pyramid = FeaturePyramidNetwork([8, 16, 24], 8, LastLevelMaxPool())

    def forward(self, x):
        features = {}
        for index, stage in enumerate(self.stages):
            x = features[str(index)] = stage(x)
        return self.pyramid(features)


def build(name):
    library, _, model = name.partition("/")
    if library == "timm":
        import timm

        return timm.create_model(model, num_classes=10)
    if library == "smp":
        import segmentation_models_pytorch as smp

        return getattr(smp, model)("resnet18", encoder_weights=None, classes=3)
    if model == "FeaturePyramidNetwork":
        return Pyramid()
    import torchvision

    options = {"num_classes": 10}
    if model.startswith(("fcn", "deeplab", "lraspp")):
        options["weights_backbone"] = None
    if model == "googlenet":
        options.update(aux_logits=False, transform_input=True, init_weights=False)
    with torch.device("meta" if model == "vgg11" else "cpu"):
        network = torchvision.models.get_model(model, **options)
    if model == "vgg11":  # Its plain head has 120 million weights.
        network.classifier = nn.Linear(512 * 7 * 7, 10)
        for layer in network.features.to_empty(device="cpu"):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
    return network
