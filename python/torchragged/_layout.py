"""How a batch's logical axes stand to those of its packed tensor."""

from typing import NamedTuple


class Layout(NamedTuple):
    """The packed tensor is [P, *channel axes], of which `lead` come before the pixels.

    So [P, C] is [N, C, H, W] with a lead of 1, and [N, H, W, C] with a lead of 0. A `flat` batch
    has one pixel axis, which also takes in the next packed axis: [P, G, M] is [N, G, M * H * W].
    """

    lead: int
    flat: bool = False

    def rank(self, packed_rank: int) -> int:
        return packed_rank if self.flat else packed_rank + 2

    def pixel_axes(self) -> tuple[int, ...]:
        return (self.lead + 1,) if self.flat else (self.lead + 1, self.lead + 2)

    def is_channel(self, axis: int) -> bool:
        return axis != 0 and axis not in self.pixel_axes()

    def packed_axis(self, axis: int) -> int:
        """Of a logical channel axis."""
        return axis if self.flat or axis <= self.lead else axis - 2

    def without(self, axes: list[int]) -> "Layout":
        """After logical channel axes are dropped."""
        return Layout(self.lead - len([axis for axis in axes if axis <= self.lead]), self.flat)

    def inserting(self, axis: int) -> "Layout":
        """After a channel axis is inserted at a logical position."""
        return Layout(self.lead + 1, self.flat) if axis <= self.lead + 1 else self


NCHW = Layout(1)
PIXELS_FIRST = Layout(0)  # [N, H, W] and [N, H, W, C].
