"""`torchragged.adapt`: how much runs packed, what it costs, and detectors against their own batch."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import torchragged
from benchmarks.measure import Contender, Step, check, race
from benchmarks.report import Row, Table, Target, show_time
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes, Workload
from torchragged import RaggedBatch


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


def flop_shares(adapted: Any, x: RaggedBatch, **kwargs: Any) -> tuple[float, float]:
    """The share of the images' FLOPs alone that lies in modules which run packed, and its GFLOP."""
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
    return sum(spans) / counter.get_total_flops(), counter.get_total_flops() / 1e9
