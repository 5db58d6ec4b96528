"""Runs a Python function an instruction at a time, and asks a host before it touches any value.

Only the instructions named here run, so one that stores an attribute or a global, imports, or is
new in a later Python raises `Unproven`. This file does not depend on torch.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Generator, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, Protocol


class Unproven(Exception):
    """The code does something that a graph might not repeat."""


class Host(Protocol):
    def read(self, owner: Any, name: str) -> Any: ...
    def read_global(self, function: FunctionType, name: str) -> Any: ...
    def new_cell(self, *contents: Any) -> CellType: ...
    def read_cell(self, cell: CellType) -> Any: ...
    def write_cell(self, cell: CellType, value: Any) -> None: ...
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def truth(self, value: Any) -> bool: ...
    def iterate(self, value: Any) -> Iterator[Any]: ...
    def unpack(self, value: Any, count: int) -> list[Any]: ...


_VERSION = sys.version_info[:2]
_NULL = object()  # An empty slot of the stack.
_IGNORED = set("CACHE COPY_FREE_VARS EXTENDED_ARG GEN_START NOP NOT_TAKEN PRECALL RESUME".split())
_IGNORED |= {"POP_BLOCK", "SETUP_FINALLY"}
_SIGNS = dict(
    zip(
        "+ - * / // % ** @ & | ^ << >>".split(),
        "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split(),
    )
)
_WORDS = (
    "ADD SUBTRACT MULTIPLY TRUE_DIVIDE FLOOR_DIVIDE MODULO POWER MATRIX_MULTIPLY AND OR XOR LSHIFT "
    "RSHIFT"
)
# By an instruction's name, or by the sign that is its argument.
_BINARY = {
    key: getattr(operator, f"__{name}__")
    for key, name in [
        *_SIGNS.items(),
        *((f"{sign}=", f"i{name}") for sign, name in _SIGNS.items()),
        *((f"BINARY_{word}", name) for word, name in zip(_WORDS.split(), _SIGNS.values())),
        *((f"INPLACE_{word}", f"i{name}") for word, name in zip(_WORDS.split(), _SIGNS.values())),
        *zip("< <= == != > >=".split(), "lt le eq ne gt ge".split()),
        ("[]", "getitem"),
        ("BINARY_SUBSCR", "getitem"),
    ]
}
_UNARY = {
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_POSITIVE": operator.pos,
    "INTRINSIC_UNARY_POSITIVE": operator.pos,
    "UNARY_INVERT": operator.invert,
    "LIST_TO_TUPLE": tuple,
    "INTRINSIC_LIST_TO_TUPLE": tuple,
    "FORMAT_SIMPLE": format,
}
_FUNCTION_PARTS = {8: "closure", 4: "annotations", 2: "kwdefaults", 1: "defaults"}


@functools.lru_cache(maxsize=1024)
def instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}


def handles_exceptions(code: CodeType) -> bool:
    names = {step.opname for step in instructions(code).values()}
    return bool(names & {"PUSH_EXC_INFO", "SETUP_FINALLY"})


def run(host: Host, function: FunctionType, args: Any, kwargs: Any) -> Any:
    """What the function returns. For a generator function, that is an iterator.

    No `except` clause runs: an exception ends the run.
    """
    code = function.__code__
    if code.co_flags & inspect.CO_GENERATOR and handles_exceptions(code):
        raise Unproven(f"{code.co_name} handles exceptions")
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unproven(f"{code.co_name} is asynchronous")
    if set(code.co_freevars) & set(code.co_varnames):
        raise Unproven(f"{code.co_name} has two variables of one name")
    steps = _Frame(host, function, args, kwargs).steps()
    if code.co_flags & inspect.CO_GENERATOR:
        return steps
    try:
        next(steps)
    except StopIteration as stop:
        return stop.value


def _function(code: CodeType, scope: dict[str, Any], parts: dict[str, Any]) -> FunctionType:
    made = FunctionType(code, scope, None, parts.get("defaults"), parts.get("closure"))
    made.__kwdefaults__ = parts.get("kwdefaults")
    return made


class _Frame:
    def __init__(self, host: Host, function: FunctionType, args: Any, kwargs: Any) -> None:
        self.host, self.function, self.code = host, function, function.__code__
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()
        parts = {name: getattr(function, f"__{name}__") for name in _FUNCTION_PARTS.values()}
        # A bare copy, since a decorator may have given the function another's signature.
        bound = inspect.signature(_function(self.code, {}, parts)).bind(*args, **kwargs)
        bound.apply_defaults()
        self.locals = dict(bound.arguments)
        if self.code.co_varnames[:1] == (".0",):  # A comprehension's, which inspect renames.
            self.locals = {".0": args[0]}
        self.locals.update(zip(self.code.co_freevars, function.__closure__ or ()))
        if _VERSION == (3, 10):
            for name in self.code.co_cellvars:
                self._make_cell(name)

    def steps(self) -> Generator[Any, None, Any]:
        listing = list(instructions(self.code).values())
        places = {step.offset: index for index, step in enumerate(listing)}
        index = 0
        while True:
            step, index = listing[index], index + 1
            if step.opname == "RETURN_VALUE":
                return self.stack.pop()
            if step.opname == "RETURN_CONST":
                return step.argval
            if step.opname == "YIELD_VALUE":
                yield self.stack.pop()
                self.stack.append(None)
            elif "JUMP" in step.opname or step.opname == "FOR_ITER":
                index = places[step.argval] if self._jumps(step.opname) else index
            elif step.opname not in _IGNORED:
                families = self._move, self._variable, self._operate, self._build, self._invoke
                if not any(family(step) for family in families):
                    raise Unproven(f"{self.code.co_name} uses {step.opname}")

    def _pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _make_cell(self, name: str) -> None:
        value = self.locals.get(name, _NULL)
        self.locals[name] = self.host.new_cell(*(() if value is _NULL else (value,)))

    def _jumps(self, name: str) -> bool:
        stack, host = self.stack, self.host
        match name.replace("_FORWARD", "").replace("_BACKWARD", ""):
            case "JUMP" | "JUMP_ABSOLUTE" | "JUMP_NO_INTERRUPT":
                return True
            case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                return host.truth(stack.pop()) == name.endswith("TRUE")
            case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
                return bool(host.call(operator.is_, stack.pop(), None) != ("NOT" in name))
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                jumps = host.truth(stack[-1]) == ("TRUE" in name)
                self._pop(0 if jumps else 1)
                return jumps
            case "FOR_ITER":
                stack.append(item := next(stack[-1], _NULL))
                self._pop(2 if item is _NULL and _VERSION < (3, 12) else 0)
                return item is _NULL
        raise Unproven(f"{self.code.co_name} uses {name}")

    # Each of the following runs an instruction if it is of its family, and says whether it was.

    def _move(self, step: Any) -> bool:
        stack = self.stack
        match step.opname:
            case "POP_TOP" | "POP_ITER":
                stack.pop()
            case "END_FOR":
                self._pop(2 if _VERSION == (3, 12) else 1)
            case "PUSH_NULL" | "RETURN_GENERATOR":
                stack.append(_NULL)
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                stack.append(step.argval)
            case "COPY" | "DUP_TOP":
                stack.append(stack[-(step.arg or 1)])
            case "DUP_TOP_TWO":
                stack += stack[-2:]
            case "SWAP":
                stack[-1], stack[-step.arg] = stack[-step.arg], stack[-1]
            case "ROT_TWO" | "ROT_THREE" | "ROT_FOUR":
                stack.insert(-1 - ["TWO", "THREE", "FOUR"].index(step.opname[4:]), stack.pop())
            case _:
                return False
        return True

    def _variable(self, step: Any) -> bool:
        stack, host, name = self.stack, self.host, step.argval
        match step.opname.replace("_BORROW", ""):
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_CLOSURE":
                stack.append(self.locals[name])
            case "LOAD_FAST_LOAD_FAST":
                stack += [self.locals[each] for each in name]
            case "LOAD_FAST_AND_CLEAR":
                stack.append(self.locals.pop(name, _NULL))
            case "STORE_FAST":
                self.locals[name] = stack.pop()
            case "STORE_FAST_STORE_FAST":
                self.locals.update([(each, stack.pop()) for each in name])
            case "STORE_FAST_LOAD_FAST":
                self.locals[name[0]] = stack.pop()
                stack.append(self.locals[name[1]])
            case "DELETE_FAST":
                del self.locals[name]
            case "MAKE_CELL":
                self._make_cell(name)
            case "LOAD_DEREF":
                stack.append(host.read_cell(self.locals[name]))
            case "STORE_DEREF":
                host.write_cell(self.locals[name], stack.pop())
            case "LOAD_GLOBAL":
                stack += [_NULL] * (_VERSION >= (3, 11) and step.arg & 1)
                stack.append(host.read_global(self.function, name))
            case "LOAD_ATTR" | "LOAD_METHOD":
                stack.append(host.read(stack.pop(), name))
                stack += [_NULL] * (
                    step.arg & 1 if _VERSION >= (3, 12) else step.opname == "LOAD_METHOD"
                )
            case "LOAD_SUPER_ATTR":
                stack.append(host.read(host.call(*self._pop(3)), name))
                stack += [_NULL] * (step.arg & 1)
            case _:
                return False
        return True

    def _operate(self, step: Any) -> bool:
        stack, host = self.stack, self.host
        match step.argrepr if step.opname == "CALL_INTRINSIC_1" else step.opname:
            case name if name in _UNARY:
                stack.append(host.call(_UNARY[name], stack.pop()))
            case name if name in _BINARY:
                stack.append(host.call(_BINARY[name], *self._pop(2)))
            case "BINARY_OP":
                stack.append(host.call(_BINARY[step.argrepr], *self._pop(2)))
            case "COMPARE_OP":
                result = host.call(_BINARY[step.argval], *self._pop(2))
                stack.append(host.truth(result) if step.argrepr.startswith("bool") else result)
            case "IS_OP":
                stack.append(host.call(operator.is_, *self._pop(2)) != bool(step.arg))
            case "CONTAINS_OP":
                found = host.call(operator.contains, *self._pop(2)[::-1])
                stack.append(host.truth(found) != bool(step.arg))
            case "TO_BOOL" | "UNARY_NOT":
                stack.append(host.truth(stack.pop()) == (step.opname == "TO_BOOL"))
            case "BINARY_SLICE":
                bounds = slice(*self._pop(2))
                stack.append(host.call(operator.getitem, stack.pop(), bounds))
            case "STORE_SUBSCR" | "STORE_SLICE":
                key = stack.pop() if step.opname == "STORE_SUBSCR" else slice(*self._pop(2))
                host.call(operator.setitem, stack.pop(), key, stack.pop())
            case "GET_ITER":
                stack.append(host.iterate(stack.pop()))
            case "UNPACK_SEQUENCE":
                stack += host.unpack(stack.pop(), step.arg)[::-1]
            case "UNPACK_EX":
                items, before = list(host.iterate(stack.pop())), step.arg & 255
                end = len(items) - (step.arg >> 8)
                if end < before:
                    raise ValueError("not enough values to unpack")
                stack += [*items[:before], items[before:end], *items[end:]][::-1]
            case "FORMAT_VALUE" | "FORMAT_WITH_SPEC" if not (step.arg or 0) & 3:
                stack.append(host.call(format, *self._pop(1 if step.arg == 0 else 2)))
            case _:
                return False
        return True

    def _build(self, step: Any) -> bool:
        stack, host = self.stack, self.host
        match step.opname:
            case "BUILD_TUPLE":
                stack.append(tuple(self._pop(step.arg)))
            case "BUILD_LIST":
                stack.append(self._pop(step.arg))
            case "BUILD_SLICE":
                stack.append(slice(*self._pop(step.arg)))
            case "BUILD_STRING":
                add = functools.partial(host.call, operator.add)
                stack.append(functools.reduce(add, self._pop(step.arg)))
            case "BUILD_MAP":
                items = self._pop(2 * step.arg)
                stack.append(host.call(dict, list(zip(items[::2], items[1::2]))))
            case "BUILD_CONST_KEY_MAP":
                stack.append(dict(zip(stack.pop(), self._pop(step.arg))))
            case "LIST_APPEND":
                item = stack.pop()
                stack[-step.arg].append(item)
            case "LIST_EXTEND":
                more = host.iterate(stack.pop())
                stack[-step.arg].extend(more)
            case "MAP_ADD":
                pair = self._pop(2)
                host.call(operator.setitem, stack[-step.arg], *pair)
            case "DICT_MERGE" | "DICT_UPDATE":
                entries = host.call(dict, stack.pop())
                if step.opname == "DICT_MERGE" and entries.keys() & stack[-step.arg].keys():
                    raise TypeError("a keyword argument is given twice")
                stack[-step.arg].update(entries)
            case "MAKE_FUNCTION":
                code = self._pop(2 if _VERSION == (3, 10) else 1)[0]
                flags = step.arg or 0
                parts = {name: stack.pop() for bit, name in _FUNCTION_PARTS.items() if flags & bit}
                parts.setdefault("closure", tuple(CellType() for _ in code.co_freevars))
                stack.append(_function(code, self.function.__globals__, parts))
            case "SET_FUNCTION_ATTRIBUTE":
                made = stack.pop()
                parts = {name: getattr(made, f"__{name}__") for name in _FUNCTION_PARTS.values()}
                parts[_FUNCTION_PARTS[step.arg]] = stack.pop()
                stack.append(_function(made.__code__, made.__globals__, parts))
            case _:
                return False
        return True

    def _invoke(self, step: Any) -> bool:
        kwargs: Any
        match step.opname:
            case "KW_NAMES":
                self.keywords = self.code.co_consts[step.arg]
                return True
            case "CALL" | "CALL_FUNCTION" | "CALL_METHOD" | "CALL_KW" | "CALL_FUNCTION_KW":
                names = self.stack.pop() if step.opname.endswith("KW") else self.keywords
                kwargs, self.keywords = dict(zip(names, self._pop(len(names)))), ()
                args = self._pop(step.arg - len(names))
            case "CALL_FUNCTION_EX":
                given = self.stack.pop() if _VERSION >= (3, 14) or step.arg & 1 else _NULL
                kwargs = {} if given is _NULL else given
                args = list(self.host.iterate(self.stack.pop()))
            case _:
                return False
        # Beside the function lies its first argument or an empty slot, on either side.
        slots = self._pop(1 if _VERSION == (3, 10) and step.opname != "CALL_METHOD" else 2)
        function, *args = [slot for slot in slots if slot is not _NULL] + args
        if function is super and not args:
            first = self.code.co_varnames[0]
            instance = self.locals[first]
            if first in self.code.co_cellvars:
                instance = self.host.read_cell(instance)
            args = [self.locals["__class__"].cell_contents, instance]
        self.stack.append(self.host.call(function, *args, **kwargs))
        return True
