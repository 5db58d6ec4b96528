"""`torchragged.adapt`: how much runs packed, what it costs, and how detectors fare."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import torchragged
from benchmarks.measure import Contender, Step, check, race, wall_time
from benchmarks.report import Row, Table, Target, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes, Workload
from torchragged import RaggedBatch

_DETECTORS = ["fasterrcnn", "maskrcnn", "retinanet", "fcos"]


class _Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += not func.is_view
        return func(*args, **kwargs or {})


def op_calls(model: Callable[..., Any], *args: Any) -> int:
    """How many ops reach the dispatcher, views aside."""
    with _Counter() as counter:
        model(*args)
    return counter.calls


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query, key, value)


def packed_share(adapted: Any, x: RaggedBatch, **kwargs: Any) -> float:
    """The share of the images' FLOPs alone that lies in modules which run packed."""
    with torch.no_grad():
        adapted(x, **kwargs)
        report = adapted.report()
        names = {e.name for e in report if e.packed} - {e.name for e in report if not e.packed}
        on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        counter = FlopCounterMode(display=False, custom_mapping={on_cpu: _attention_flops})
        starts, spans = [], []

        def enter(*_: Any) -> None:
            starts.append(counter.get_total_flops())

        def leave(*_: Any) -> None:
            start = starts.pop()
            spans.append(0 if starts else counter.get_total_flops() - start)

        modules = [module for name, module in adapted._model.named_modules() if name in names]
        handles = [module.register_forward_pre_hook(enter) for module in modules]
        handles += [module.register_forward_hook(leave) for module in modules]
        split = [name for name, value in kwargs.items() if isinstance(value, (Tensor, list))]
        with counter:
            torchragged.per_image(lambda x, **own: adapted._model(x, **own) is None, split=split)(
                x, **kwargs
            )
        for handle in handles:
            handle.remove()
    return sum(spans) / counter.get_total_flops()


def _images(sizes: Sizes, settings: Settings, multiple: int = 1) -> list[Tensor]:
    rounded = np.maximum(sizes // multiple, 1) * multiple
    return [torch.rand(3, *size, device=settings.device) for size in rounded.tolist()]


def _prepared(model: torch.nn.Module, settings: Settings) -> Any:
    return model.to(settings.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _step(settings: Settings, function: Callable[..., Any], *args: Any, grad: bool = False) -> Step:
    def step() -> Any:
        low = settings.dtype != torch.float32
        with (
            torch.set_grad_enabled(grad),
            torch.autocast(settings.device.type, settings.dtype, low),
        ):
            return function(*args)

    return step


def _alone(model: Callable[..., Tensor], images: list[Tensor]) -> Tensor:
    return torch.cat([model(x[None].contiguous(memory_format=torch.channels_last)) for x in images])


def _row(
    contenders: dict[str, Contender],
    first: float,
    share: float,
    bounds: dict[str, float],
    settings: Settings,
) -> Row:
    timings = race(contenders, settings)
    row = speed_row(timings, settings.targets(bounds, bounds), first_call=first, packed=share)
    steps = first / float(np.median(timings.seconds["adapted"]))
    row.cells |= {"first call": f"{steps:.1f} steps", "packed": f"{share:.1%}"}
    row.targets.append(Target("packed", share, 0.9))
    return row


def _classifier_row(name: str, workload: Workload, settings: Settings) -> Row:
    import timm

    is_vit = name != "resnet18"
    model = timm.create_model(name, **{"dynamic_img_size": True} if is_vit else {})
    model = _prepared(model.eval(), settings)
    adapted = torchragged.adapt(model)

    def images(index: int) -> list[Tensor]:
        return _images(workload.batches[index], settings, 16 if is_vit else 1)

    def on_batch(function: Any, index: int) -> Step:
        return _step(settings, function, RaggedBatch.from_images(images(index)))

    own = images(0)
    x = RaggedBatch.from_images(own)
    first = wall_time(_step(settings, adapted, x), settings.device)
    tolerance = max(1e-3, 8 * torch.finfo(settings.dtype).eps) * (10 if settings.cuda else 1)
    check([_step(settings, adapted, x)()], [_step(settings, _alone, model, own)()], tolerance)
    contenders: dict[str, Contender] = {"adapted": partial(on_batch, adapted)}
    contenders["loop"] = lambda index: _step(settings, _alone, model, images(index))
    if not is_vit:
        contenders["unadapted"] = partial(on_batch, model)
    bounds = {} if is_vit else {"unadapted": round(1 / 1.05, 3)}
    row = _row(contenders, first, packed_share(adapted, x), bounds, settings)
    with torch.no_grad():
        calls = op_calls(adapted, x), op_calls(model, own[0].expand(len(own), -1, -1, -1))
    row.cells["op calls"] = f"{calls[0]} / {calls[1]}"
    row.figures["op_calls"] = calls
    if is_vit:
        row.targets.append(Target("op calls", calls[0] / calls[1], 4, at_most=True))
    return row


def _targets(images: list[Tensor]) -> list[dict[str, Tensor]]:
    targets = []
    for image in images:
        height, width = image.shape[1:]
        corners = torch.cat([torch.rand(3, 2) * 0.4, 0.6 + torch.rand(3, 2) * 0.4], 1)
        target = {
            "boxes": corners * torch.tensor([width, height] * 2),
            "labels": torch.randint(1, 91, (3,)),
            "masks": torch.randint(2, (3, height, width), dtype=torch.uint8),
        }
        targets.append({key: value.to(image.device) for key, value in target.items()})
    return targets


def _detector(name: str, settings: Settings) -> Any:
    """On a CPU at a fraction of the usual size, and with as many times fewer regions."""
    import torchvision

    shrink = 12 if settings.quick else 1 if settings.cuda else 6
    options = {"min_size": 800 // shrink, "max_size": 1333 // shrink}
    usual = {
        "rpn_post_nms_top_n_test": 1000,
        "rpn_post_nms_top_n_train": 2000,
        "box_batch_size_per_image": 512,
        "box_detections_per_img": 100,
    }
    if "rcnn" in name:
        options |= {key: max(count // shrink**2, 4) for key, count in usual.items()}
    model = torchvision.models.get_model(f"{name}_resnet50_fpn", weights_backbone=None, **options)
    for module in model.backbone.modules():  # Random weights would grow from block to block.
        if isinstance(module, torchvision.models.resnet.Bottleneck):
            torch.nn.init.constant_(module.bn3.weight, 0.1)
    return _prepared(model, settings)


def _detector_row(name: str, training: bool, workload: Workload, settings: Settings) -> Row:
    model = _detector(name, settings).train(training)
    model.backbone.eval()  # Frozen statistics, as with pretrained weights.
    adapted = torchragged.adapt(model, split="targets")

    def run(function: Any, images: Any, targets: Any) -> Any:
        result = function(images, targets)
        if training:
            sum(result.values()).backward()
        return result

    def loop(images: list[Tensor], targets: Any) -> list[Any]:
        return [run(model, [x], targets and [targets[k]]) for k, x in enumerate(images)]

    def prepare(function: Any, index: int) -> Step:
        images = _images(workload.batches[index], settings)
        return _step(
            settings, function, images, _targets(images) if training else None, grad=training
        )

    functions = {"adapted": partial(run, adapted), "loop": loop, "stock": partial(run, model)}
    first = wall_time(prepare(functions["adapted"], 0), settings.device)
    images = _images(workload.batches[0], settings)[:2]
    x = RaggedBatch.from_images(images)
    if not training and settings.dtype == torch.float32:
        found, alone = _step(settings, adapted, x)(), _step(settings, loop, images, None)()
        scores = [[own["scores"][:1] for own in side] for side in (found, [x for (x,) in alone])]
        if any(len(own) for own in scores[1]):
            check([torch.cat(scores[0])], [torch.cat(scores[1])], 1e-2)
    share = packed_share(adapted, x, **{"targets": _targets(images)} if training else {})
    contenders: dict[str, Contender] = {key: partial(prepare, f) for key, f in functions.items()}
    return _row(contenders, first, share, {"stock": 1.6, "loop": 1.3}, settings)


def tables(settings: Settings) -> Iterator[Table]:
    workload = settings.workloads[0]
    many = workload if settings.cuda or settings.quick else workload.but(count=32, stride=2)
    yield Table(
        "Adapted classifiers",
        "Inference through `torchragged.adapt(model)`. `unadapted` is the same ragged batch "
        "without it, `packed` the share of the FLOPs, and `op calls` are against a dense batch's.",
        ["adapted", "loop", "unadapted", "packed", "op calls", "first call"],
        [
            (f"{name}, {own}", partial(_classifier_row, name, own, settings))
            for name, own in [("resnet18", workload), ("vit_small_patch16_224", many)]
        ],
    )
    few = workload.but(count=min(workload.count, 8))
    cases = [
        (
            f"{name} {'training' if training else 'inference'}, {few.count} {few.name}",
            partial(_detector_row, name, training, few, settings),
        )
        for name in _DETECTORS[: 1 if settings.quick else None]
        for training in (False, True)
        if settings.long or not training
    ]
    yield Table(
        "Adapted detectors",
        "torchvision's detectors with ResNet-50. `stock` is their own batch, which pads.",
        ["adapted", "stock", "loop", "packed", "first call"],
        cases,
    )
