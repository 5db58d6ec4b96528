"""A model that is fused as a whole: a graph whose layers hold folded weights.

The model's own modules stay behind it, without their weights. A change to a setting goes to them,
and they are traced again.
"""

import copy
import functools
import importlib
import operator
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn

from torchragged import _compat
from torchragged.nn._blocks import may_run
from torchragged.nn._guards import MISSING, Contents, Guard, Guards, Hookless, reachable
from torchragged.nn._migration import unfold
from torchragged.nn._part import empty_layer, member
from torchragged.nn._rewrite import Fusion, fold, rewrite, works_in_place
from torchragged.nn._shortcuts import shortened
from torchragged.nn.tracing import Trace, is_inert, trace


def _refusal(change: str) -> RuntimeError:
    return RuntimeError(
        f"torchragged.fuse: the fused model cannot follow {change}. Change the original model, "
        "and fuse it again"
    )


class _Origin:
    """What a fused model knows of the model that it came from. A pickle has no `model`."""

    def __init__(self, fused: "FusedModel", model: nn.Module) -> None:
        self.fused = fused
        self.model: nn.Module | None = model
        self.keys = set(model.state_dict())
        self.layers: dict[str, Fusion] = {}
        self.read: set[str] = set()  # The paths of the attributes that are built into the graph.
        self.guards, self.watched = Guards([]), Guards([])
        self.busy = self.dropped = False

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        was, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = was

    def rely_on(self, traced: Trace) -> None:
        guards = traced.guards.values()
        self.guards = Guards(guards)
        # The other owners can be changed only through the fused model, which sees it at once.
        self.watched = Guards(guard for guard in guards if id(guard.owner) not in traced.entered)
        self.read = {
            f"{traced.paths[id(guard.owner)]}.{guard.name}".lstrip(".")
            for guard in guards
            if id(guard.owner) in traced.paths
        }

    def follow(self, change: str) -> None:
        """Traces the model again, and builds the graph from the layers that there are."""
        whole = [module for module in self.fused.modules() if not isinstance(module, _StandIn)]
        traced = None if self.model is None else trace(self.model, whole)
        if traced is None:
            raise _refusal(change)
        fusions = rewrite(traced, live=False)
        with self.unwatched():
            for node, fusion in fusions.items():
                same = [name for name in self.layers if self.layers[name].recipe == fusion.recipe]
                if not same:
                    raise _refusal(f"{change}, which needs weights that it has not kept")
                equal = [name for name in same if self.layers[name] == fusion]
                if not equal:
                    layer = member(self.fused, same[0])
                    equal = [self.add_layer(fusion, layer.weight, layer.bias)]
                node.target = node.target if node.target in equal else equal[0]
            self.install(traced, change)

    def add_layer(self, fusion: Fusion, weight: Any, bias: Any) -> str:
        name = f"fused_{len(self.layers)}"
        while hasattr(self.model, name):
            name += "_again"
        layer = empty_layer(fusion, weight, live=False)
        for key, value in (("weight", weight), ("bias", bias)):
            if value is not None and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
            setattr(layer, key, value)
        self.layers[name] = fusion
        self.fused.add_module(name, layer)
        return name

    def install(self, traced: Trace, change: str) -> None:
        nodes = [node for node in traced.graph.nodes if node.op in ("get_attr", "call_module")]
        paths = [node.target for node in nodes if not node.meta.get("fused")]
        for path in sorted(paths, key=lambda path: path.count(".")):
            self._attach(path, change)
        self.fused.graph = traced.graph
        self.rely_on(traced)

    def _attach(self, path: str, change: str) -> None:
        """Puts one of the model's tensors or modules at the same path in the fused model."""
        *steps, name = path.split(".")
        owner: Any = self.fused
        for depth, step in enumerate(steps):
            if not hasattr(owner, step):
                owner.add_module(step, Shell(self, ".".join(steps[: depth + 1])))
            owner = getattr(owner, step)
        present, value = getattr(owner, name, None), member(self.model, path)
        if present is not None and not isinstance(present, Shell):
            return
        tensors = [held for held in reachable(value).values() if isinstance(held, Tensor)]
        gone = self.dropped and any(tensor.is_meta for tensor in tensors)
        if gone or present is not None:
            raise _refusal(f"{change}, which needs the weights of {path} as they were")
        if isinstance(value, (nn.Module, nn.Parameter)):
            setattr(owner, name, value)
        else:
            source = member(self.model, ".".join(steps))
            listed = path in self.keys or name not in dict(source.named_buffers(recurse=False))
            owner.register_buffer(name, value, persistent=listed)

    def drop_weights(self) -> None:
        assert self.model is not None
        kept, self.dropped = reachable(self.fused.contents()), True
        for module in self.model.modules():
            if id(module) not in kept and not isinstance(module, torch.jit.ScriptModule):
                for table in (vars(module), *_compat.tables(module)):
                    for name, value in table.items():
                        if isinstance(value, Tensor):
                            table[name] = _dropped(value)

    def translate(self, state: dict[str, Any], prefix: str) -> None:
        """Rewrites the original model's keys in a state dict as the fused model's."""
        if self.model is not None:
            unfold(self.fused, self.model, state, prefix)
        own = self.fused.state_dict()
        for name, (_, _, (paths, eps)) in self.layers.items():
            given = [path for path in paths if path and prefix + path in state]
            lacking = [path for path in paths if path and path not in given]
            if not given or (lacking and f"{prefix}{name}.weight" in state):
                continue
            if lacking:
                raise RuntimeError(
                    f"torchragged.fuse folded {given[0]} together with {', '.join(lacking)}, so "
                    "a state dict must have all of them or none"
                )
            folded = fold([path and state[prefix + path] for path in paths], eps, torch.float64)
            for key, value in zip(("weight", "bias"), folded):
                if value is not None:
                    state[f"{prefix}{name}.{key}"] = value.detach()
        for key in self.keys - own.keys():
            state.pop(prefix + key, None)

    def __getstate__(self) -> dict[str, Any]:
        """Without the model's classes and globals, which need not exist where it is loaded."""
        kept = reachable(self.fused.contents())
        watched = [
            guard
            for guard in self.watched.all
            if id(guard.owner) in kept
            and type(guard) in (Guard, Contents, Hookless)
            and guard.value is not MISSING
        ]
        return {**vars(self), "model": None, "guards": Guards([]), "watched": Guards(watched)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Origin":
        twin = memo[id(self)] = object.__new__(_Origin)
        state = {name: value for name, value in vars(self).items() if type(value) is not Guards}
        vars(twin).update(copy.deepcopy(state, memo))
        return twin


def _dropped(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty


def settings(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that a fused model shows, such as timm's `pretrained_cfg`."""
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


class _StandIn(nn.Module):
    """Passes changes on to the module at `_path` in the model."""

    _origin: _Origin
    _path: str

    def train(self, mode: bool = True) -> Any:
        if mode:
            warnings.warn("a model from torchragged.fuse stays in eval mode", stacklevel=2)
        return super().train(False)

    def __setattr__(self, name: str, value: Any) -> None:
        self._change(name, value, lambda module: nn.Module.__setattr__(module, name, value))

    def __delattr__(self, name: str) -> None:
        self._change(name, MISSING, lambda module: nn.Module.__delattr__(module, name))

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._change(name, module, lambda owner: nn.Module.add_module(owner, name, module))

    def _change(self, name: str, value: Any, apply: Any) -> None:
        origin, old = vars(self).get("_origin"), getattr(self, name, MISSING)
        if origin is None or origin.busy or old is value or name in ("graph", *origin.layers):
            return apply(self)
        path = f"{self._path}.{name}".lstrip(".")
        if any(path in fusion.recipe.paths for fusion in origin.layers.values()):
            raise _refusal(f"a new {path}, which is part of a fused layer")
        if origin.model is None:
            looked_up = isinstance(old, Tensor) and isinstance(value, Tensor)
            if isinstance(old, nn.Module) and isinstance(value, nn.Module):
                # A convolution may have been moved past the old one.
                looked_up = is_inert(value) and not works_in_place(value)
            if path in origin.read and (not looked_up or isinstance(old, Shell)):
                raise _refusal(f"a new {path} once it has been pickled")
            return apply(self)
        source = member(origin.model, self._path)
        tables: list[dict[str, Any]] = [origin.layers]
        for module in self, source, origin.fused:
            tables += vars(module), *_compat.tables(module)
        saved = [dict(table) for table in tables]
        try:
            apply(source)
            apply(self)
            if not origin.guards.hold():
                origin.follow(f"a new {path}")
        except Exception:
            for table, entries in zip(tables, saved):
                table.clear()
                table.update(entries)
            raise

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if not self._path:
            self._origin.translate(*args[:2])
        with self._origin.unwatched():  # `assign=True` sets attributes.
            super()._load_from_state_dict(*args, **kwargs)


class Shell(_StandIn):
    """Holds what the graph still needs of a module that it took in."""

    def __init__(self, origin: _Origin, path: str) -> None:
        super().__init__()
        source = member(origin.model, path)
        for name, value in settings(source).items():
            if not any(isinstance(held, (nn.Module, Tensor)) for held in reachable(value).values()):
                vars(self)[name] = value
        vars(self).update(_origin=origin, _path=path, training=False)

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(f"a new hook on {self._path}, which it no longer calls")

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook
    register_backward_hook = _refuse_hook


class _Name(NamedTuple):
    """A function by its place, as some of torch's cannot be pickled."""

    module: str
    name: str


class _Result:
    """A node by its position."""

    def __init__(self, index: int) -> None:
        self.index = index


class FusedModel(_StandIn, fx.GraphModule):
    def __init__(self, model: nn.Module, traced: Trace, fusions: dict[fx.Node, Fusion]) -> None:
        fx.GraphModule.__init__(self, nn.Module(), fx.Graph(), type(model).__name__)
        origin = _Origin(self, model)
        for node, fusion in fusions.items():
            tensors = [member(model, path) for path in fusion.recipe.paths]
            node.target = origin.add_layer(fusion, *fold(tensors, fusion.recipe.eps, torch.float64))
        with origin.unwatched():
            origin.install(traced, "this model")
        for name, value in settings(model).items():
            if not hasattr(self, name):
                vars(self)[name] = value
        vars(self).update(_origin=origin, _path="", training=False)
        origin.drop_weights()

    def contents(self) -> list[Any]:
        """What the fused model holds, short of the model behind it."""
        held: list[Any] = []
        for module in self.modules():
            if not isinstance(module, _StandIn):
                held.append(module)
            else:
                held += settings(module).values()
        return held

    def recompile(self) -> Any:
        code = super().recompile()
        generated = type(self).forward
        shorter = functools.cache(lambda: shortened(self, self.graph) or generated)

        @functools.wraps(generated)
        def forward(self: FusedModel, *args: Any, **kwargs: Any) -> Any:
            if self._origin.watched.hold():
                return (shorter() if may_run() else generated)(self, *args, **kwargs)
            torch.compiler.disable(self._catch_up)()
            return type(self).forward.__wrapped__(self, *args, **kwargs)  # type: ignore[attr-defined]

        type(self).forward = forward
        return code

    def _catch_up(self) -> None:
        for guard in self._origin.watched.all:
            if not guard.holds():
                return self._origin.follow(f"a change to {guard.name}, which forward reads")

    def __reduce__(self) -> Any:
        """fx's own pickle traces the code again on loading, which takes buffers for constants."""
        self._catch_up()
        places = {node: _Result(index) for index, node in enumerate(self.graph.nodes)}
        steps = []
        for node in places:
            target = node.target
            where = _Name(str(getattr(target, "__module__", "")), getattr(target, "__name__", ""))
            if getattr(sys.modules.get(where.module), where.name, None) is target:
                target = where
            operands = _map((node.args, node.kwargs), fx.Node, places.__getitem__)
            steps.append((node.op, target, *operands))
        generated = ("_graph", "_code", "_compiled_call_impl")
        state = {name: value for name, value in vars(self).items() if name not in generated}
        return _blank, (type(self).__name__,), (state, steps)

    def __setstate__(self, stored: Any) -> None:
        state, steps = stored
        graph, nodes = fx.Graph(), list[fx.Node]()
        for op, target, args, kwargs in steps:
            if isinstance(target, _Name):
                target = getattr(importlib.import_module(target.module), target.name)
            operands = _map((args, kwargs), _Result, lambda result: nodes[result.index])
            nodes.append(graph.create_node(op, target, *operands))
        self.graph = graph
        vars(self).update({**state, "_code": self.code})

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedModel":
        _, arguments, stored = self.__reduce__()
        twin = memo[id(self)] = _blank(*arguments)
        twin.__setstate__(copy.deepcopy(stored, memo))
        for name in "guards", "watched":
            guards = getattr(self._origin, name).all
            setattr(twin._origin, name, Guards(guard.for_copy(memo) for guard in guards))
        return twin


def _blank(name: str) -> FusedModel:
    blank = FusedModel.__new__(FusedModel)
    fx.GraphModule.__init__(blank, nn.Module(), fx.Graph(), name)
    return blank


def _map(value: Any, kind: type, function: Any) -> Any:
    """Replaces each object of one kind in a node's arguments, and leaves built-in containers."""
    inner = functools.partial(_map, kind=kind, function=function)
    if isinstance(value, dict):
        return {key: inner(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(map(inner, value))
    if isinstance(value, slice):
        return slice(*inner(operator.attrgetter("start", "stop", "step")(value)))
    return function(value) if isinstance(value, kind) else value
