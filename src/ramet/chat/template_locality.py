"""Whether a chat template writes each message without regard to those far from it.

With such a template, the text that new messages add to a long conversation can be found from the first few messages and
the last few. Any template may hide a rule such as "after 100 messages, write this", so trying it out would prove
nothing. Its source is read instead, and anything that is not known to be safe counts against it.
"""

from collections.abc import Iterator

from jinja2 import nodes

MAX_MARGIN = 16
_NEAR_ATTRIBUTES = frozenset({"first", "last", "previtem", "nextitem"})
_STATEFUL_GLOBALS = frozenset({"cycler", "joiner"})

_Ancestors = tuple[nodes.Node, ...]
"""The nodes around a node, the nearest first."""


class _NotLocal(Exception):
    pass


def margin_of(template: nodes.Template) -> int | None:
    """Return how many messages must stay at each end of a conversation. None if all of them may matter.

    An even number of messages between the two ends can be left out. The text of the last messages, and any refusal of
    them, then stays the same.
    """
    try:
        margin = _Analysis(template).margin()
    except _NotLocal:
        return None
    return margin if margin <= MAX_MARGIN else None


class _Analysis:
    """Accepts one loop over the messages that keeps no state, and looks only at its neighbours and the first few."""

    def __init__(self, template: nodes.Template) -> None:
        self._nodes = list(_walk(template, ()))
        self._dropped = 0  # messages that slices such as messages[1:] leave out, in all
        self._farthest = 0  # the highest position that the template names
        self._lists = {"messages"}  # the variables that may hold the messages
        assignments = list(template.find_all(nodes.Assign))
        for _ in assignments:
            self._lists |= {
                assignment.target.name
                for assignment in assignments
                if isinstance(assignment.target, nodes.Name) and self._is_the_list(assignment.node)
            }
        loops = [loop for loop in template.find_all(nodes.For) if self._is_the_list(loop.iter)]
        _require(len(loops) == 1 and loops[0].test is None and not loops[0].recursive)
        self._loop = loops[0]

    def margin(self) -> int:
        for node, ancestors in self._nodes:
            if node is self._loop:
                _require(_is_top_level(ancestors))
            elif isinstance(node, nodes.Break):
                _require(self._loop_around(node, ancestors) is not self._loop)
            elif isinstance(node, nodes.NSRef):  # An assignment to a namespace outlives its iteration.
                _require(not any(outer is self._loop or isinstance(outer, nodes.Macro) for outer in ancestors))
            elif isinstance(node, nodes.Name) and node.ctx == "load":
                _require(node.name not in _STATEFUL_GLOBALS)
                if node.name in self._lists:
                    self._check_list(node, ancestors)
                elif node.name == "loop" and self._loop_around(node, ancestors) is self._loop:
                    self._check_loop_variable(ancestors)
        return self._farthest + 2 * (1 + self._dropped)

    def _is_the_list(self, node: nodes.Node) -> bool:
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node = node.node
        return isinstance(node, nodes.Name) and node.name in self._lists

    def _check_list(self, node: nodes.Node, ancestors: _Ancestors) -> None:
        parent = ancestors[0]
        if isinstance(parent, nodes.Getitem) and parent.node is node and isinstance(parent.arg, nodes.Slice):
            _require(parent.arg.stop is None and parent.arg.step is None)
            self._dropped += _natural(parent.arg.start)
            self._check_list(parent, ancestors[1:])
        elif isinstance(parent, nodes.Getitem) and parent.node is node:
            if not (_is_neighbour(parent.arg) and self._loop_around(node, ancestors) is self._loop):
                self._note_position(parent.arg)
        elif isinstance(parent, nodes.Assign):
            _require(isinstance(parent.target, nodes.Name) and self._is_the_list(node) and _is_top_level(ancestors[1:]))
        elif isinstance(parent, nodes.Filter) and parent.name in ("length", "count"):
            self._check_comparison(parent, ancestors[1])
        else:
            _require(parent is self._loop or _is_condition(node, ancestors))

    def _check_loop_variable(self, ancestors: _Ancestors) -> None:
        attribute, user = ancestors[:2]
        if not isinstance(attribute, nodes.Getattr):
            raise _NotLocal
        if attribute.attr in _NEAR_ATTRIBUTES:
            return
        _require(attribute.attr in ("index", "index0"))
        if isinstance(user, nodes.Mod):
            _require(_natural(user.right) == 2)
        elif _is_neighbour(user):
            lookup = ancestors[2]
            _require(isinstance(lookup, nodes.Getitem) and self._is_the_list(lookup.node))
        else:
            self._check_comparison(attribute, user)

    def _check_comparison(self, number: nodes.Node, user: nodes.Node) -> None:
        """A position or a length may only be compared with a constant."""
        if not (isinstance(user, nodes.Compare) and user.expr is number and len(user.ops) == 1):
            raise _NotLocal
        self._note_position(user.ops[0].expr)

    def _note_position(self, node: nodes.Node) -> None:
        self._farthest = max(self._farthest, _natural(node))

    @staticmethod
    def _loop_around(node: nodes.Node, ancestors: _Ancestors) -> nodes.For | None:
        """Return the innermost loop in whose body the node is, which is the one that `loop` and `break` mean."""
        for inner, outer in zip((node, *ancestors), ancestors, strict=False):
            if isinstance(outer, nodes.For) and any(inner is statement for statement in outer.body):
                return outer
        return None


def _walk(node: nodes.Node, ancestors: _Ancestors) -> Iterator[tuple[nodes.Node, _Ancestors]]:
    yield node, ancestors
    for child in node.iter_child_nodes():
        yield from _walk(child, (node, *ancestors))


def _require(condition: bool) -> None:
    if not condition:
        raise _NotLocal


def _natural(node: nodes.Node | None) -> int:
    """Return the value of a constant whole number. A negative one is no constant to Jinja's parser."""
    if isinstance(node, nodes.Const) and isinstance(node.value, int):
        return node.value
    raise _NotLocal


def _is_top_level(ancestors: _Ancestors) -> bool:
    return all(isinstance(outer, nodes.Template | nodes.If) for outer in ancestors)


def _is_condition(node: nodes.Node, ancestors: _Ancestors) -> bool:
    """Tell whether only the node's truth is used, as in `if messages and ...`."""
    parent = ancestors[0]
    if isinstance(parent, nodes.And | nodes.Or):
        return _is_condition(parent, ancestors[1:])
    return isinstance(parent, nodes.Not) or (isinstance(parent, nodes.If | nodes.CondExpr) and parent.test is node)


def _is_neighbour(node: nodes.Node) -> bool:
    """Tell whether it is `loop.index0 - 1` or `loop.index0 + 1`."""
    match node:
        case nodes.Add(left=left, right=nodes.Const(value=1)) | nodes.Sub(left=left, right=nodes.Const(value=1)):
            return left == nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")
    return False
