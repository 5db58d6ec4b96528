"""Compares the interpreter behind `fuse` with Python itself. It needs no torch."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import CellType, FunctionType, MethodType

spec = importlib.util.spec_from_file_location("_bytecode", Path(sys.argv[1]))
bytecode = importlib.util.module_from_spec(spec)
spec.loader.exec_module(bytecode)


class Anything:
    """A host that allows everything."""

    read, new_cell, truth, iterate = map(staticmethod, (getattr, CellType, bool, iter))

    def read_global(self, function, name):
        return {**function.__builtins__, **function.__globals__}[name]

    def read_cell(self, cell):
        return cell.cell_contents

    def write_cell(self, cell, value):
        cell.cell_contents = value

    def unpack(self, value, count):
        return list(value)

    def call(self, function, /, *args, **kwargs):
        if isinstance(function, MethodType):
            function, args = function.__func__, (function.__self__, *args)
        if isinstance(function, FunctionType):
            return bytecode.run(self, function, args, kwargs)
        return function(*args, **kwargs)


def arithmetic(n):
    a = b = n
    a += 2
    b **= 2
    a, b = b, a
    c, d, e = a - b, a // 2, a % 3
    c, d, e = e, c, d
    return a * b / 4, -c, +d, ~e, not n, n << 1 | 8 ^ n & 5 >> 1, 0 < n <= 3, (f := n + 1) * f


def branches(n):
    given = None if n > 2 else n
    found = [given is None, given is not None, n in (1, 2), n not in [3], n and "a", n or "b"]
    if given is not None and not (n == 1 or n != 2):
        found.append("two")
    elif given is None:
        found.append("none")
    assert found, "never"
    return found


def loops(n):
    found = []
    for i, (j, k) in enumerate(zip(range(9), "abcdefg")):
        if i == 1:
            continue
        if j > n + 3:
            break
        found += [k]
    else:
        found.append("all")
    while n > 0:
        n -= 1
        found.append(n)
    return found


def containers(n):
    items = [*range(n), 7, 8, 9]
    first, *middle, last = items
    items[0] += 5
    items[1:2] = [0, 0]
    table = {"a": n, "b": 2, **{n: 1}}
    table["c"] = items[::2], items[1:], (*items, 1)
    del n
    return first, middle, last, table, f"{first} and {last:>3}!", [1, 2, 3]


def comprehensions(n):
    i = "kept"
    grid = [[i * j + n for j in range(i) if j != 1] for i in range(4)]
    late = [lambda: k for k in range(3)]  # noqa: B023
    return grid, i, dict.fromkeys("ab", n), sum(k * n for k in range(4)), [get() for get in late]


def calls(n):
    def inner(a, b=2, *rest, c: int = 3, **more):
        nonlocal n
        n += 1
        return a, b, rest, c, more, n

    def pairs():
        for i in range(2):
            yield i, n

    by_name = inner(1, c=n), inner(*(1, 2, 3), **{"d": 4}, c=0), inner(*[n]), inner(b=1, a=0)
    return by_name, list(pairs()), "a b".split(sep=" "), functools.reduce(max, [n, 1])


class Base:
    def value(self, n, scale=1):
        return n * scale


class Derived(Base):
    def value(self, n):
        method = super().value
        again = [(lambda: self)() is self, super(Derived, self).value(1)]  # noqa: UP008
        return super().value(n, scale=2), method(n), again


def inherits(n):
    return Derived().value(n)


def stores_a_global(n):
    global stored
    stored = n


def stores_an_attribute(n):
    Base.stored = n


def deletes_an_item(n):
    del [n][0]


def imports(n):
    import os  # noqa: F401


def catches(n):
    try:
        n = 6 // (n + 1)
    except ValueError:
        return 0
    finally:
        n += 1
    return n


def enters(n):
    with memoryview(b""):
        return n


for function in arithmetic, branches, loops, containers, comprehensions, calls, inherits, catches:
    for n in range(5):
        actual = Anything().call(function, n)
        assert repr(actual) == repr(function(n)), (function.__name__, actual, function(n))
for function in stores_a_global, stores_an_attribute, deletes_an_item, imports, enters:
    try:
        Anything().call(function, 1)
    except bytecode.Unproven:
        continue
    raise AssertionError(f"{function.__name__} ran")
