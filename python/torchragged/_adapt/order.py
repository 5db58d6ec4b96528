"""Which of the images that wait at different calls is behind, so that the others wait for it."""

import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple

Position = list[tuple[CodeType, int]]  # The stack, outermost first.


class Progress(NamedTuple):
    now: Position
    before: Position  # At the image's previous meeting.

    def advanced(self, frame: FrameType | None) -> "Progress":
        position = []
        while frame is not None:
            position.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return Progress(position[::-1], self.now)

    def _went_back(self, depth: int) -> bool:
        """Whether it has begun another turn of a loop in this frame."""
        if len(self.before) <= depth or self.before[:depth] != self.now[:depth]:
            return False
        (code, earlier), (own_code, own) = self.before[depth], self.now[depth]
        return code is own_code and own < earlier

    def is_behind(self, other: "Progress") -> bool | None:
        """For two images inside the same modules. None if their places do not tell."""
        for depth, ((code, own), (other_code, theirs)) in enumerate(zip(self.now, other.now)):
            if code is not other_code:
                return None
            if own != theirs:
                if not any(own in loop and theirs in loop for loop in _loops(code)):
                    return own < theirs
                return (self._went_back(depth), own) < (other._went_back(depth), theirs)
        return None


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[range]:
    jumps = [op for op in dis.get_instructions(code) if op.opcode in dis.hasjrel + dis.hasjabs]
    return [range(op.argval, op.offset + 1) for op in jumps if op.argval < op.offset]
