"""This file finds which variables and which keys of messages a template reads, from its syntax tree.

A record's key that no format knows is passed to the template only if the template reads it.
"""

import re

from jinja2 import nodes

from raysft.rendering.jinja.sandbox import parse_template
from raysft.rendering.renderer import ReadKeys

_NAME_OF_A_MESSAGE = re.compile(r"m|turn|\w*(message|msg)s?")


def keys_read_by(source: str) -> ReadKeys:
    syntax = parse_template(source)
    message_keys = set()
    for attribute in syntax.tree.find_all(nodes.Getattr):  # message.key
        if _is_message(attribute.node):
            message_keys.add(attribute.attr)
    for subscript in syntax.tree.find_all(nodes.Getitem):  # message['key']
        if _is_message(subscript.node) and isinstance(subscript.arg, nodes.Const):
            message_keys.add(str(subscript.arg.value))
    for call in syntax.tree.find_all(nodes.Call):  # message.get('key')
        is_method_of_message = isinstance(call.node, nodes.Getattr) and _is_message(call.node.node)
        if is_method_of_message and call.args and isinstance(call.args[0], nodes.Const):
            message_keys.add(str(call.args[0].value))
    return ReadKeys(variables=syntax.variables, message_keys=frozenset(message_keys))


def _is_message(node: nodes.Node) -> bool:
    """Guess from its name whether an expression is a message, as `message` and `messages[0]` are."""
    if isinstance(node, nodes.Getitem):
        has_string_key = isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str)
        if has_string_key:
            return False
        node = node.node
    return isinstance(node, nodes.Name) and _NAME_OF_A_MESSAGE.fullmatch(node.name) is not None
