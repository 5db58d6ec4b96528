"""Which of the images that wait at different calls is behind, so that the others wait for it."""

import dis
import functools
from types import CodeType, FrameType


def position(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """Outermost first."""
    found = []
    while frame is not None:
        found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return found[::-1]


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[range]:
    jumps = [op for op in dis.get_instructions(code) if op.opcode in dis.hasjrel + dis.hasjabs]
    return [range(op.argval, op.offset + 1) for op in jumps if op.argval < op.offset]


def is_before(first: list[tuple[CodeType, int]], second: list[tuple[CodeType, int]]) -> bool | None:
    """By their places in the code. None in a loop, where either may be a turn ahead."""
    for (code, own), (other_code, other) in zip(first, second):
        if code is not other_code or any(own in loop and other in loop for loop in _loops(code)):
            return None
        if own != other:
            return own < other
    return None
