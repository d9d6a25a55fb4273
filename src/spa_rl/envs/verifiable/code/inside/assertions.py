"""Telling whether a checker asserted anything as it ran."""

import ast
import re
from types import CodeType
from typing import Any

NOTE = "__checked__"


def compile_with_notes(checker: str) -> CodeType:
    """Compile a checker so that it calls the global `NOTE` before each statement that can fail the reply."""
    return compile(ast.fix_missing_locations(_NoteAssertions().visit(ast.parse(checker))), "<checker>", "exec")


def has_assertion(checker: str) -> bool:
    tree = ast.parse(checker)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    def never_runs(node: ast.stmt) -> bool:
        return isinstance(node, ast.FunctionDef) and not (node.name in used or node.name.startswith(("check", "test")))

    tree.body = [node for node in tree.body if not never_runs(node)]
    return NOTE in ast.unparse(_NoteAssertions().visit(tree))


class _NoteAssertions(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Try) and any(map(_swallows, node.handlers)):
            # Its body cannot fail the reply, but its `else` can.
            body = node.body
            node.body = []
            self.generic_visit(node)
            node.body = body
            asserts = any(map(_fails, node.orelse))
        else:
            self.generic_visit(node)
            asserts = _asserts(node)
        return [ast.parse(f"{NOTE}(True)").body[0], node] if asserts else node


def _swallows(handler: ast.ExceptHandler) -> bool:
    """Whether it catches a failed assertion, and only prints or passes."""
    catches = not handler.type or re.search(r"\b(AssertionError|(Base)?Exception)\b", ast.unparse(handler.type))
    return bool(catches) and all(isinstance(one, ast.Pass) or _called(one) == "print" for one in handler.body)


def _asserts(node: ast.AST) -> bool:
    if isinstance(node, ast.Try) or (isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test)):
        return any(map(_fails, node.body + node.orelse))
    if isinstance(node, ast.With):
        return any(_called(item.context_expr).startswith(("assert", "raises")) for item in node.items)
    return isinstance(node, ast.Assert) or (isinstance(node, ast.Expr) and _called(node).startswith("assert"))


def _fails(statement: ast.stmt) -> bool:
    always = isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant)
    return always or isinstance(statement, ast.Raise) or _called(statement) in ("exit", "quit", "fail")


def _called(node: ast.AST) -> str:
    """The last name of the function that it calls, if it is a call."""
    call = node.value if isinstance(node, ast.Expr) else node
    return ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""
