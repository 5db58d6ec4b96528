"""What a run measures, and for how long."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import torch

from benchmarks.workloads import Workload

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    workloads: list[Workload]  # The first gets every row; the others get ResNet-18's.
    effort: Literal["quick", "default", "long"] = "default"
    wgmma: bool = False

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def stand_in(self) -> bool:
        """The device is tests/standin's, whose times are no card's."""
        return self.cuda and hasattr(torch.cuda, "stand_in")

    @property
    def quick(self) -> bool:
        return self.effort == "quick"

    @property
    def long(self) -> bool:
        return self.effort == "long"

    def targets(self, cpu: dict[str, Choice], cuda: dict[str, Choice]) -> dict[str, Choice]:
        """Targets are set for float32 on a CPU and bfloat16 on a GPU, at the full batch sizes."""
        dtype = torch.bfloat16 if self.cuda else torch.float32
        if self.quick or self.stand_in or self.dtype != dtype:
            return {}
        return cuda if self.cuda else cpu
