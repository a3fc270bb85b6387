"""The graph's data structures, its printer and its traversals.

A graph is a list of immutable nodes, producers first. `Builder` makes graphs, and `rewrite` derives
one from another.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distfuse.ir.op import Op
from distfuse.ir.tensor_type import TensorType

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Origin:
    """The user's call that a node stems from, which error messages and `explain` name."""

    call: str
    location: str = ""  # file:line

    def __str__(self) -> str:
        return f"{self.call} at {self.location}" if self.location else self.call


class Node:
    """One application of an op to values.

    Nodes and values compare by identity, so hashing never walks the graph.
    """

    __slots__ = ("args", "op", "origin", "results")

    def __init__(
        self, op: Op, args: Sequence[Value], origin: Origin, types: Iterable[TensorType]
    ) -> None:
        self.op, self.args, self.origin = op, tuple(args), origin
        self.results = tuple([Value(self, type_) for type_ in types])


class Value:
    """One result of a node."""

    __slots__ = ("dtype", "node", "shape", "type")

    def __init__(self, node: Node, type_: TensorType) -> None:
        self.node, self.type = node, type_
        self.dtype, self.shape = type_

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.type} from {self.node.origin}>"


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]  # in a valid execution order, without the `Input` nodes
    outputs: tuple[Value, ...]

    def users(self) -> dict[Value, list[Node]]:
        """Maps each value to the nodes that read it. A node appears once for each such operand."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for arg in node.args:
                users[arg].append(node)
            for result in node.results:
                users[result] = []
        return users

    def __str__(self) -> str:
        """Prints one line per node, as in `%1: f32[8] = Reduce[sum, (1,)](%0)`."""
        nodes = [*(value.node for value in self.inputs), *self.nodes]
        names = {v: f"%{k}" for k, v in enumerate(v for node in nodes for v in node.results)}
        lines = [show_node(node, names.__getitem__) for node in nodes]
        return "\n".join([*lines, f"return {', '.join(names[v] for v in self.outputs)}"])


def show_node(node: Node, name: Callable[[Value], str]) -> str:
    results = ", ".join(f"{name(value)}: {value.type}" for value in node.results)
    return f"{results} = {node.op}({', '.join(map(name, node.args))})"


def upstream(values: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Node]:
    """Returns the nodes that compute `values`, producers first.

    The search does not enter the producer of a value for which `stop` is true.
    """
    # This is `post_order` without its generality, since the segmenter calls it for every merge.
    found: dict[Node, None] = {}
    path: list[tuple[Node, Iterator[Value]]] = []
    pending = iter(values)
    while True:
        for value in pending:
            if (node := value.node) not in found and not (stop and stop(value)):
                path.append((node, pending))
                pending = iter(node.args)
                break
        else:
            if not path:
                return [*found]
            node, pending = path.pop()
            found[node] = None


def post_order(
    roots: Iterable[T], needs: Callable[[T], list[T]], done: Container[T] = ()
) -> Iterator[tuple[T, list[T]]]:
    """Yields (item, needs(item)) in depth-first post-order, once for each item not in `done`.

    It keeps its own stack, since a graph may be deeper than Python's.
    """
    seen: set[T] = set()
    path: list[tuple[T, list[T], Iterator[T]]] = []
    pending = iter(roots)
    while True:
        for item in pending:
            if item not in seen and item not in done:
                seen.add(item)
                path.append((item, needed := needs(item), pending))
                pending = iter(needed)
                break
        else:
            if not path:
                return
            item, needed, pending = path.pop()
            yield item, needed
