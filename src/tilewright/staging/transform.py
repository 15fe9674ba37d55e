"""Rewrites a function's control flow as calls of `hooks`, which decide whether it happens now or at run time.

Statements stay where they are, with their lines and columns.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from tilewright.staging.source import HOOKS

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOAD = ast.Load()


def transformed(function: ast.FunctionDef | ast.Lambda) -> Any:
    return ast.fix_missing_locations(_Rewriter().visit(function))


def _at(node: Any, place: ast.AST) -> Any:
    return ast.copy_location(node, place)


def _name(name: str) -> ast.expr:
    return ast.Name(name, _LOAD)


def _member(owner: str, name: str) -> ast.expr:
    return ast.Attribute(_name(owner), name, _LOAD)


def _call(owner: str, name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_member(owner, name), list(arguments), [])


def _hook(name: str, place: ast.AST, *arguments: ast.expr) -> Any:
    return _at(_call(HOOKS, name, *arguments), place)


def _lambda(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _with(context: ast.expr, body: list[ast.stmt], name: str | None = None) -> ast.stmt:
    return ast.With([ast.withitem(context, ast.Name(name, ast.Store()) if name else None)], body)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _own_nodes(child)


def _can_defer(node: ast.AST) -> bool:
    """Whether its parts mean the same inside a lambda."""
    return not any(
        isinstance(n, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for n in _own_nodes(node)
    )


def _sequence_depth(pattern: ast.AST) -> int:
    inner = max(map(_sequence_depth, ast.iter_child_nodes(pattern)), default=0)
    return inner + isinstance(pattern, ast.MatchSequence)


class _Singletons(ast.NodeTransformer):
    """`case True` asks `is`, which a stand-in can answer only by way of a class pattern."""

    def visit_MatchSingleton(self, node: ast.MatchSingleton) -> Any:
        if node.value is None:
            return node
        return _at(ast.MatchClass(_member(HOOKS, f"Is{node.value}"), [], [], []), node)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.numbers = itertools.count()
        # The variable with the function's join. Generators and classes have none, and keep their statements.
        self.function: str | None = None
        self.receiver: str | None = None
        self.parameters: set[str] = set()
        self.in_class = False
        # For each loop, where `break` and `continue` go.
        self.loops: list[tuple[ast.expr, ast.expr]] = []

    def fresh(self) -> str:
        return f"{HOOKS}{next(self.numbers)}"

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(statement) for statement in statements)
        return [new for each in visited for new in (each if isinstance(each, list) else [each])]

    def scope(self, node: Any) -> Any:
        parameters = [] if isinstance(node, ast.ClassDef) else [*node.args.posonlyargs, *node.args.args]
        if not isinstance(node, ast.ClassDef):
            node.args.defaults = [self.visit(default) for default in node.args.defaults]
            node.args.kw_defaults = [default and self.visit(default) for default in node.args.kw_defaults]
        outer = self.function, self.receiver, self.in_class, self.loops, self.parameters
        self.parameters = {parameter.arg for parameter in parameters}
        is_plain = isinstance(node, ast.FunctionDef) and not any(
            isinstance(own, ast.Yield | ast.YieldFrom) for own in _own_nodes(node)
        )
        self.function, self.loops = self.fresh() if is_plain else None, []
        self.receiver = parameters[0].arg if parameters else None
        self.in_class = isinstance(node, ast.ClassDef)
        names = {
            own.id if isinstance(own, ast.Name) else own.arg
            for own in ast.walk(node)
            if isinstance(own, ast.Name | ast.arg)
        }
        attributes = {own.attr for own in ast.walk(node) if isinstance(own, ast.Attribute)}
        node.body = self.visit(node.body) if isinstance(node, ast.Lambda) else self.block(node.body)
        if self.function:
            mentions = [*map(_name, sorted(names)), *map(ast.Constant, sorted(attributes))]
            context = _call(HOOKS, "FunctionBody", _lambda(ast.List(mentions, _LOAD)))
            body = [_with(context, node.body, self.function), ast.Return(_member(self.function, "result"))]
            node.body = [_at(statement, _first_line(node)) for statement in body]
        self.function, self.receiver, self.in_class, self.loops, self.parameters = outer
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = scope

    # Expressions.

    def visit_Name(self, node: ast.Name) -> Any:
        return _hook("use", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call, hook: str = "called") -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self.receiver:
            node.args = [_name("__class__"), _name(self.receiver)]
        node.args = [self.iterable(x) if hook == "iterator" else self.visit(x) for x in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        node.func = _hook(hook, node.func, self.visit(node.func))
        return node

    def iterable(self, node: ast.expr) -> Any:
        return self.visit_Call(node, "iterator") if isinstance(node, ast.Call) else self.visit(node)

    def defers(self, node: ast.AST) -> bool:
        return not self.in_class and _can_defer(node)

    def test(self, node: ast.expr) -> Any:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self.defers(node):
            return self.chain(node, [_hook("truth", value, self.test(value)) for value in node.values])
        return self.visit(node)

    def chain(self, node: ast.BoolOp, values: list[ast.expr]) -> Any:
        result = values.pop()
        for value in reversed(values):
            result = _hook("both" if isinstance(node.op, ast.And) else "either", node, value, _lambda(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not self.defers(node):
            return self.generic_visit(node)
        return self.chain(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _hook("negation", node, self.test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not self.defers(node):
            return self.generic_visit(node)
        test, yes, no = self.test(node.test), self.visit(node.body), self.visit(node.orelse)
        return _hook("choose", node, test, _lambda(yes), _lambda(no))

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1 and not self.defers(node):
            return self.generic_visit(node)
        return self.compare(node, self.visit(node.left), node.ops, [self.visit(x) for x in node.comparators])

    def compare(
        self, node: ast.AST, left: ast.expr, operators: list[ast.cmpop], rights: list[ast.expr]
    ) -> Any:
        if len(operators) > 1:
            a, b = self.fresh(), self.fresh()
            first = self.compare(node, _name(a), operators[:1], [_name(b)])
            rest = self.compare(node, _name(b), operators[1:], rights[1:])
            return _at(
                ast.Call(_lambda(_hook("both", node, first, _lambda(rest)), a, b), [left, rights[0]], []),
                node,
            )
        if isinstance(operators[0], ast.In | ast.NotIn):
            found = _hook("is_in", node, left, rights[0])
            return found if isinstance(operators[0], ast.In) else _hook("negation", node, found)
        is_none = isinstance(rights[0], ast.Constant) and rights[0].value is None
        if isinstance(operators[0], ast.Is | ast.IsNot) and not is_none:
            same = _hook("identical", node, left, rights[0])
            return same if isinstance(operators[0], ast.Is) else _hook("negation", node, same)
        return _at(ast.Compare(left, operators, rights), node)

    # Statements.

    def visit_Match(self, node: ast.Match) -> Any:
        depth = max(_sequence_depth(case.pattern) for case in node.cases)
        self.generic_visit(node)
        node.subject = _hook("matched", node.subject, node.subject, ast.Constant(depth))
        return node

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.pattern = _Singletons().visit(node.pattern)
        node.guard, node.body = node.guard and self.visit(node.guard), self.block(node.body)
        return node

    def assigned(self, node: ast.stmt, targets: list[ast.expr], value: ast.expr) -> Any:
        names = [own.id for target in targets for own in ast.walk(target) if isinstance(own, ast.Name)]
        return _hook("assigned", node, self.visit(value), *map(ast.Constant, names))

    def rebindings(self, node: ast.stmt, targets: list[ast.expr]) -> list[ast.stmt]:
        """What follows a statement that may assign to the function's parameters."""
        stored = (own for target in targets for own in ast.walk(target) if isinstance(own, ast.Name))
        names = [own.id for own in stored if isinstance(own.ctx, ast.Store) and own.id in self.parameters]
        return [
            _at(ast.Expr(_call(self.function, "rebind", ast.Constant(name), _name(name))), node)
            for name in names
            if self.function
        ]

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.value = self.assigned(node, node.targets, node.value)
        node.targets = [self.visit(target) for target in node.targets]
        return [node, *self.rebindings(node, node.targets)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        node.value = node.value and self.assigned(node, [node.target], node.value)
        node.target = self.visit(node.target)
        return [node, *self.rebindings(node, [node.target] if node.value else [])]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        name = node.target.id
        before = _assign(name, _hook("use", node.target, _name(name)))
        after = ast.Expr(_hook("assigned", node, _name(name), ast.Constant(name)))
        return [_at(before, node), node, _at(after, node), *self.rebindings(node, [node.target])]

    def jump(self, node: ast.stmt, *arguments: ast.expr) -> Any:
        return _at(ast.Raise(_hook("Jump", node, *arguments)), node)

    def visit_Return(self, node: ast.Return) -> Any:
        if not self.function:
            return self.generic_visit(node)
        return self.jump(
            node, _name(self.function), self.assigned(node, [], node.value or ast.Constant(None))
        )

    def visit_Break(self, node: ast.Break) -> Any:
        return self.jump(node, self.loops[-1][0]) if self.function else node

    def visit_Continue(self, node: ast.Continue) -> Any:
        return self.jump(node, self.loops[-1][1]) if self.function else node

    def visit_Raise(self, node: ast.Raise) -> Any:
        self.generic_visit(node)
        if self.function and node.exc:
            node.exc = _hook("raised", node, node.exc)
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        if not (self.function and __debug__ and _can_defer(node)):
            return self.generic_visit(node)
        message = _lambda(self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test)))
        return _at(ast.Expr(_hook("require", node, self.test(node.test), message)), node)

    def visit_If(self, node: ast.If) -> Any:
        if not self.function:
            return self.generic_visit(node)
        branch, cases = self.fresh(), [node]
        while len(cases[-1].orelse) == 1 and isinstance(cases[-1].orelse[0], ast.If):
            cases.append(cases[-1].orelse[0])
        parts = [(case.test, case.body) for case in cases]
        parts.append((_at(ast.Constant(True), node.test), cases[-1].orelse or [ast.Pass()]))
        statements = [_at(_assign(branch, _call(HOOKS, "Branch")), node.test)]
        for test, body in parts:
            reached = ast.BoolOp(
                ast.And(), [_call(branch, "is_open"), _call(branch, "test", self.test(test))]
            )
            statements.append(_at(_with(_name(branch), [ast.If(reached, self.block(body), [])]), test))
        return [*statements, _at(ast.Expr(_call(branch, "close")), node.test)]

    def loop(self, node: ast.For | ast.While) -> Any:
        if not self.function:
            return self.generic_visit(node)
        loop, after_else = self.fresh(), self.fresh()
        if isinstance(node, ast.For):
            header, arguments = node.iter, [self.iterable(node.iter)]
            first: ast.stmt = ast.Assign([self.visit(node.target)], _member(loop, "item"))
        else:
            header, arguments = node.test, []
            first = ast.Expr(_call(loop, "test", self.test(node.test)))
        self.loops.append(
            (_name(after_else) if node.orelse else _member(loop, "exit"), _member(loop, "iteration"))
        )
        iteration = _with(_name(loop), [first, *self.block(node.body)])
        self.loops.pop()
        statements = [
            _assign(loop, _call(HOOKS, "LoopStatement", *arguments)),
            ast.While(_call(loop, "next_iteration"), [iteration], []),
        ]
        if node.orelse:
            statements = [_with(_call(HOOKS, "Join"), [*statements, *self.block(node.orelse)], after_else)]
        return [_at(statement, header) for statement in statements]

    visit_For = visit_While = loop

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, _at(ast.Expr(_hook("caught", node.body[0])), node.body[0]))
        return node

    def protected(self, node: Any) -> Any:
        self.generic_visit(node)
        if self.function:
            catches = bool(getattr(node, "handlers", ()))
            cleans_up = isinstance(node, ast.With) or bool(node.finalbody)
            context = _call(HOOKS, "Try", ast.Constant(catches), ast.Constant(cleans_up))
            node.body = [_at(_with(context, node.body), _first_line(node))]
            if catches:
                node.handlers.insert(0, ast.ExceptHandler(_member(HOOKS, "Jump"), None, [ast.Raise()]))
            for item in getattr(node, "items", ()):
                item.context_expr = _hook("Shielded", item.context_expr, item.context_expr)
        return node

    visit_Try = visit_With = protected


def _first_line(node: ast.stmt) -> ast.AST:
    return ast.Pass(
        lineno=node.lineno,
        end_lineno=node.lineno,
        col_offset=node.col_offset,
        end_col_offset=node.col_offset + 3,
    )
