"""`fuse(model)` against ONNX Runtime and OpenVINO, on one image at a time and on a dense batch."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

import torchragged
from benchmarks import networks, rivals
from benchmarks.measure import Contender, Step, check, race
from benchmarks.networks import INFERENCE
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Workload

Engine = Callable[[np.ndarray], np.ndarray]

# Against the better engine's loop, and its dense batch.
_MOBILE = 1.4, 1.0
_TARGETS = {
    "ResNet-18": (1.8, 1.5),
    "ResNet-50": (1.5, 1.25),
    "MobileNetV2": _MOBILE,
    "MobileNetV3": _MOBILE,
    "EfficientNet-B0": _MOBILE,
    "ConvNeXt-T": (1.2, 1.0),
}
_SMALLEST_SIDE = {"ConvNeXt-T": 32}  # It has no padding, and five halvings.


def _exported(model: nn.Module, shape: tuple[int, ...] | None) -> bytes:
    """For inputs of one shape, for which the engines plan better, or for one image of any size."""
    file, free = io.BytesIO(), None if shape else {"x": {2: "height", 3: "width"}}
    example = torch.zeros(shape or (1, 3, 64, 64))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, example, file, input_names=["x"], dynamic_axes=free, dynamo=False)
    return file.getvalue()


def _onnx_runtime(model: bytes) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # On the next one's time.
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def _openvino(model: bytes) -> Engine:
    sys.modules["openvino_telemetry"] = None  # Or importing it reports to its maker.
    import openvino

    core = openvino.Core()
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


_ENGINES = {"ORT": _onnx_runtime, "OpenVINO": _openvino}
_FORMS = {"loop": "loop", "dense": "yardstick"}


def _row(name: str, workload: Workload, settings: Settings) -> Row:
    model = networks.build(name, settings)
    fused, (height, width) = torchragged.fuse(model), workload.yardstick[0].tolist()
    files = {
        "loop": _exported(model, None),
        "dense": _exported(model, (workload.count, 3, height, width)),
    }
    engines = {(key, form): _ENGINES[key](files[form]) for key in _ENGINES for form in _FORMS}

    def sizes(rival: str, index: int) -> np.ndarray:
        return rivals.step_sizes(workload, rival, index, name).clip(_SMALLEST_SIDE.get(name, 1))

    def ours(index: int) -> Step:
        return networks.model_step(fused, INFERENCE, "ragged", sizes("ragged", index), settings)

    def theirs(key: str, form: str, index: int) -> Step:
        inputs = networks.inputs(_FORMS[form], sizes(_FORMS[form], index), settings)
        arrays = [x.contiguous().numpy() for x in inputs]
        return lambda: [engines[key, form](array) for array in arrays]

    error = networks.check_model([fused], model, INFERENCE, sizes("ragged", 0), settings)
    for key in _ENGINES:
        check([torch.from_numpy(np.concatenate(theirs(key, "loop", 0)()))], ours(0)(), 1e-3)
    contenders: dict[str, Contender] = {"ragged": ours}
    contenders |= {f"{key} {form}": partial(theirs, key, form) for key, form in engines}
    timings = race(contenders, settings, memory=True, rounds=7)
    timings.peak_bytes = {"ragged": timings.peak_bytes["ragged"]}
    for form in _FORMS:
        times = [timings.seconds[f"{key} {form}"] for key in _ENGINES]
        timings.seconds[form] = min(times, key=np.median)
    return speed_row(timings, settings.targets(dict(zip(_FORMS, _TARGETS[name])), {}), error=error)


def tables(settings: Settings) -> Iterator[Table]:
    if settings.cuda or settings.dtype != torch.float32:
        return
    crops = [workload for workload in settings.workloads[1:] if workload.name == "crops"]
    cases = [(name, settings.workloads[0]) for name in _TARGETS]
    cases += [(name, own) for own in crops for name in _TARGETS if _TARGETS[name] is _MOBILE]
    yield Table(
        "Inference engines",
        "`fuse(model)` on fresh sizes. An engine's `loop` takes one image at a time, and its "
        "`dense` batch has as many images and pixels, in the one shape that it was built for. The "
        "first two columns are for the better engine. Peak memory is ours alone.",
        ["ragged", *_FORMS, *[f"{key} {form}" for form in _FORMS for key in _ENGINES], "peak MB"],
        [(f"{name}, {own}", partial(_row, name, own, settings)) for name, own in cases],
    )
