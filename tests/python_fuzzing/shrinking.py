"""Makes a program smaller, one edit of its syntax tree at a time, while it still fails in the same way."""

import ast
import functools
import time


def shrink(text, fails, seconds):
    deadline, text, tried = time.process_time() + seconds, ast.unparse(ast.parse(text)), set()
    while True:
        start, position = text, 0
        while time.process_time() < deadline:
            tree = ast.parse(text)
            edits = list(_edits(tree))
            if position >= len(edits):
                break
            edits[position]()
            smaller = ast.unparse(tree)
            if len(smaller) < len(text) and smaller not in tried and fails(smaller):
                text = smaller
            else:
                position += 1
            tried.add(smaller)
        if text == start:
            return text + "\n"


def _edits(tree):
    """Functions that each change the tree in place, with those that remove most first."""
    nodes = list(ast.walk(tree))
    for node in nodes:
        for field in ("body", "orelse", "finalbody"):
            block = getattr(node, field, None)
            if isinstance(block, list):
                for index, statement in reversed(list(enumerate(block))):
                    for replacement in ([], *_blocks_in(statement)):
                        yield functools.partial(_splice, block, index, replacement)
    for node in nodes:
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
            for element in node.value.elts:
                yield functools.partial(setattr, node, "value", element)
        for field, value in ast.iter_fields(node):
            for operand in _operands(value):
                yield functools.partial(setattr, node, field, operand)
        if isinstance(node, ast.FunctionDef) and node.name == "kernel":
            for index in range(len(node.args.args) - len(node.args.defaults)):
                yield functools.partial(_drop_parameter, nodes, node.args.args, index)


def _blocks_in(statement):
    if isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
        return [block for block in (statement.body, getattr(statement, "orelse", None)) if block]
    return []


def _splice(block, index, replacement):
    block[index : index + 1] = replacement or ([ast.Pass()] if len(block) == 1 else [])


def _operands(node):
    match node:
        case ast.BinOp(left=left, right=right) | ast.IfExp(body=left, orelse=right):
            # A literal in place of `x * 2` would turn an array into a number.
            return [side for side in (left, right) if not isinstance(side, ast.Constant)]
        case ast.BoolOp(values=values):
            return values
    return ()


def _drop_parameter(nodes, parameters, index):
    name = parameters.pop(index).arg
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id="call"), args=[ast.Name(id="kernel"), *_]):
                del node.args[index + 1 : index + 2]
                node.keywords = [keyword for keyword in node.keywords if keyword.arg != name]
