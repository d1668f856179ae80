"""Proves that a Jinja chat template is *local*: that it writes each message without regard to those far from it.

With a local template, the text that new messages add to a long conversation can be found from just the first few and
the last few messages. How many are needed at each end is the template's *margin*. `prompts` uses this so that the cost
of a turn does not grow with the length of the conversation.

Any template may hide a rule such as "after 100 messages, write this", so trying it out would prove nothing. Its syntax
tree is read instead, and anything that is not known to be safe makes the template count as not local.
"""

from collections.abc import Iterator

from jinja2 import nodes

MAX_MARGIN = 16
_LOCAL_LOOP_ATTRIBUTES = frozenset({"first", "last", "previtem", "nextitem"})
_STATEFUL_GLOBALS = frozenset({"cycler", "joiner"})

_Ancestors = tuple[nodes.Node, ...]
"""The nodes that enclose a node, with its parent first."""


class _NotLocal(Exception):
    """The template does something that is not known to be local."""


def find_margin(template: nodes.Template) -> int | None:
    """Return how many messages must stay at each end of a conversation, or None if the template may not be local.

    Any even number of messages between the two ends can be left out. The text of the last messages, and any refusal of
    them, then stays the same.
    """
    try:
        margin = _LocalityCheck(template).find_margin()
    except _NotLocal:
        return None
    return margin if margin <= MAX_MARGIN else None


class _LocalityCheck:
    """Checks one template, and raises `_NotLocal` at the first thing that it cannot accept.

    It accepts a single loop over the messages that keeps no state between iterations, and that looks only at a
    message's neighbours and at the first few messages.
    """

    def __init__(self, template: nodes.Template) -> None:
        self._template = template
        self._sliced_off = 0  # This counts the messages that slices such as `messages[1:]` leave out, in all.
        self._highest_index = 0  # This is the highest position or length that the template names.
        self._list_names = {"messages"}  # These variables may hold the list of messages.
        self._find_aliases()
        loops = [loop for loop in template.find_all(nodes.For) if self._is_message_list(loop.iter)]
        _require(len(loops) == 1 and loops[0].test is None and not loops[0].recursive)
        self._message_loop = loops[0]

    def find_margin(self) -> int:
        """Check every node of the template, and return the margin."""
        for node, ancestors in _walk(self._template, ()):
            if node is self._message_loop:
                _require(_is_top_level(ancestors))
            elif isinstance(node, nodes.Break):
                _require(not self._is_in_message_loop(node, ancestors))
            elif isinstance(node, nodes.NSRef):
                # An assignment to a namespace outlives its iteration. A macro may be called from the loop.
                _require(not any(outer is self._message_loop or isinstance(outer, nodes.Macro) for outer in ancestors))
            elif isinstance(node, nodes.Name) and node.ctx == "load":
                _require(node.name not in _STATEFUL_GLOBALS)
                if node.name in self._list_names:
                    self._check_use_of_list(node, ancestors)
                elif node.name == "loop" and self._is_in_message_loop(node, ancestors):
                    self._check_use_of_loop_variable(ancestors)
        return self._highest_index + 2 * (1 + self._sliced_off)

    def _find_aliases(self) -> None:
        """Note the variables to which the messages are assigned, as in `{% set rest = messages[1:] %}`."""
        assignments = list(self._template.find_all(nodes.Assign))
        # One alias may be made from another, and no such chain is longer than the number of assignments.
        for _ in assignments:
            for assignment in assignments:
                if isinstance(assignment.target, nodes.Name) and self._is_message_list(assignment.node):
                    self._list_names.add(assignment.target.name)

    def _is_message_list(self, node: nodes.Node) -> bool:
        """Return whether an expression is the list of messages, or a slice of it."""
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node = node.node
        return isinstance(node, nodes.Name) and node.name in self._list_names

    def _is_in_message_loop(self, node: nodes.Node, ancestors: _Ancestors) -> bool:
        """Return whether the innermost loop around a node, which `loop` and `break` refer to, is the message loop."""
        for inner, outer in zip((node, *ancestors), ancestors, strict=False):
            if isinstance(outer, nodes.For) and any(inner is statement for statement in outer.body):
                return outer is self._message_loop
        return False

    def _check_use_of_list(self, node: nodes.Node, ancestors: _Ancestors) -> None:
        """Check what the template does with an expression that is the list of messages."""
        parent = ancestors[0]
        if isinstance(parent, nodes.Getitem) and parent.node is node and isinstance(parent.arg, nodes.Slice):
            # A slice may only drop some first messages, as `messages[1:]` does.
            _require(parent.arg.stop is None and parent.arg.step is None)
            self._sliced_off += _constant_index(parent.arg.start)
            self._check_use_of_list(parent, ancestors[1:])
        elif isinstance(parent, nodes.Getitem) and parent.node is node:
            # An index must be that of a neighbour, or a constant, as in `messages[0]`.
            if not (_is_neighbour_index(parent.arg) and self._is_in_message_loop(node, ancestors)):
                self._note_index(parent.arg)
        elif isinstance(parent, nodes.Assign):
            # An alias must be one that `_find_aliases` knows, and be made outside any loop or macro.
            _require(isinstance(parent.target, nodes.Name) and self._is_message_list(node))
            _require(_is_top_level(ancestors[1:]))
        elif isinstance(parent, nodes.Filter) and parent.name in ("length", "count"):
            self._check_comparison(parent, ancestors[1])
        else:
            _require(parent is self._message_loop or _is_condition(node, ancestors))

    def _check_use_of_loop_variable(self, ancestors: _Ancestors) -> None:
        """Check what the template does with the message loop's `loop` variable, given that variable's ancestors."""
        attribute = ancestors[0]
        if not isinstance(attribute, nodes.Getattr):
            raise _NotLocal
        if attribute.attr in _LOCAL_LOOP_ATTRIBUTES:
            return
        _require(attribute.attr in ("index", "index0"))
        expression = ancestors[1]
        if isinstance(expression, nodes.Mod):
            # `loop.index0 % 2` does not change when an even number of messages is left out.
            _require(_constant_index(expression.right) == 2)
        elif _is_neighbour_index(expression):
            lookup = ancestors[2]
            _require(isinstance(lookup, nodes.Getitem) and self._is_message_list(lookup.node))
        else:
            self._check_comparison(attribute, expression)

    def _check_comparison(self, number: nodes.Node, expression: nodes.Node) -> None:
        """Check that an expression only compares `number`, which is a position or a length, with a constant."""
        if not (isinstance(expression, nodes.Compare) and expression.expr is number and len(expression.ops) == 1):
            raise _NotLocal
        self._note_index(expression.ops[0].expr)

    def _note_index(self, node: nodes.Node) -> None:
        self._highest_index = max(self._highest_index, _constant_index(node))


def _walk(node: nodes.Node, ancestors: _Ancestors) -> Iterator[tuple[nodes.Node, _Ancestors]]:
    """Yield a node and every node below it, each with its ancestors."""
    yield node, ancestors
    for child in node.iter_child_nodes():
        yield from _walk(child, (node, *ancestors))


def _require(condition: bool) -> None:
    if not condition:
        raise _NotLocal


def _constant_index(node: nodes.Node | None) -> int:
    """Return the value of an integer constant. It is never negative, since Jinja parses `-1` as an operation."""
    if isinstance(node, nodes.Const) and isinstance(node.value, int):
        return node.value
    raise _NotLocal


def _is_top_level(ancestors: _Ancestors) -> bool:
    """Return whether a node is enclosed by nothing but `if` statements."""
    return all(isinstance(outer, nodes.Template | nodes.If) for outer in ancestors)


def _is_condition(node: nodes.Node, ancestors: _Ancestors) -> bool:
    """Return whether only the truth of an expression is used, as in `if messages and ...`."""
    parent = ancestors[0]
    if isinstance(parent, nodes.And | nodes.Or):
        return _is_condition(parent, ancestors[1:])
    return isinstance(parent, nodes.Not) or (isinstance(parent, nodes.If | nodes.CondExpr) and parent.test is node)


def _is_neighbour_index(node: nodes.Node) -> bool:
    """Return whether an expression is `loop.index0 - 1` or `loop.index0 + 1`."""
    match node:
        case nodes.Add(left=left, right=nodes.Const(value=1)) | nodes.Sub(left=left, right=nodes.Const(value=1)):
            return left == nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")
    return False
