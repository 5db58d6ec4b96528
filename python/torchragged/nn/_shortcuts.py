"""A second `forward` for a fused graph, which calls `_blocks.py` for neighbouring layers.

It is derived from the graph and never stored, so the layers and their keys stay what they are.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from torchragged.nn import _blocks
from torchragged.nn._rewrite import activation_of, average_keeps_sides, is_call, only_user


def _module_of(root: nn.Module, node: Any) -> Any:
    if not isinstance(node, fx.Node) or node.op != "call_module":
        return None
    return operator.attrgetter(str(node.target))(root)


def _next_call(node: fx.Node) -> fx.Node:
    node = node.next
    return _next_call(node) if node.op == "get_attr" else node


def _follower(node: fx.Node) -> Any:
    """Its only user, if nothing runs between them that could change what either reads."""
    user = only_user(node)
    return (
        user
        if user is _next_call(node) and user.args[:1] == (node,) and node not in user.args[1:]
        else None
    )


class _Shortener:
    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self.root, self.graph, self.count = root, fx.Graph(), 0
        self.graph.output(self.graph.graph_copy(graph, {}))
        for shorten in self._block, self._gate, self._linear:
            for node in list(self.graph.nodes):
                if node.users:
                    shorten(node)

    def _groups(self, node: Any) -> int:
        """Of a fused convolution, or else 0."""
        module = _module_of(self.root, node)
        return module.groups if _blocks.is_fused_convolution(module) else 0

    def _is_pointwise(self, node: Any) -> bool:
        return self._groups(node) == 1 and _module_of(self.root, node).kernel_size == (1, 1)

    def _step(self, node: fx.Node | None) -> Any:
        if node is None:
            return None
        return self.graph.create_node("get_attr", node.target), node.kwargs.get("tensors")

    def _replace(self, chain: list[fx.Node], result: fx.Node) -> None:
        chain[-1].replace_all_uses_with(result)
        for node in reversed(chain):
            self.graph.erase_node(node)
        self.count += 1

    def _block(self, node: Any) -> None:
        if (
            len(node.args) != 1
            or not 1 < self._groups(node) == _module_of(self.root, node).in_channels
        ):
            return
        expand, after = node.args[0], _next_call(node)
        if self._groups(expand) != 1 or len(expand.args) > 1 or _follower(expand) is not node:
            expand = None
        project = _follower(node) if self._is_pointwise(_follower(node)) else None
        averaged = after.args[:1] == (node,) and average_keeps_sides(after, 2)
        chain = [link for link in (expand, node, project) if link is not None]
        if len(chain) == 1 and not averaged:
            return
        call = self.graph.call_function
        with self.graph.inserting_before(chain[-1]):
            steps, x = (self._step(expand), self._step(node)), chain[0].args[0]
            if averaged:
                both = call(_blocks.squeezed, (*steps, x))
                result, mean = (call(operator.getitem, (both, index)) for index in (0, 1))
                self._replace([after], mean)
            else:
                result = call(_blocks.block, (*steps, self._step(project), x, *chain[-1].args[1:]))
        self._replace(chain, result)

    def _gate(self, node: Any) -> None:
        product = is_call(node, operator.mul) and len(node.all_input_nodes) == 2
        if product and self._is_pointwise(project := _follower(node)):
            with self.graph.inserting_before(project):
                operands = self._step(project), *node.args, *project.args[1:]
                self._replace([node, project], self.graph.call_function(_blocks.gated, operands))

    def _linear(self, node: Any) -> None:
        if type(_module_of(self.root, node)) is not nn.Linear or len(node.args) != 1:
            return
        user = _follower(node)
        if (activation := activation_of(user)) is not None:
            with self.graph.inserting_before(user):
                operands = self._step(node)[0], node.args[0], activation
                self._replace(
                    [node, user], self.graph.call_function(_blocks.activated_linear, operands)
                )


def shortened(root: nn.Module, graph: fx.Graph) -> Callable[..., Any] | None:
    """A function of the root and the graph's arguments, or None if there is nothing to gain."""
    shortener = _Shortener(root, graph)
    if not shortener.count:
        return None
    code = shortener.graph.python_code("self")
    scope = dict(code.globals)
    exec(compile(code.src, "<torchragged.fuse>", "exec"), scope)
    return scope["forward"]
