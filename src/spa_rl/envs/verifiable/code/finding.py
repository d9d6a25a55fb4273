"""The program in a reply, and the definitions in a prompt."""

import ast
import re
import textwrap
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from spa_rl.envs.replies import without_thinking

# A fence may open after other text, and close before it or straight after the code.
_OPENING = re.compile(r"(?P<fence>(?<!`)`{3,}|^[ \t]*~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`\n]*\n", re.MULTILINE)
_PYTHON = ("python", "python3", "py", "py3")
_READS_INPUT = r"\binput\b|\bstdin\b|\bopen\(0|\bread\(0|\bfileinput\b"
_STATEMENT = re.compile(
    r"^(?:(?:@.*\n)*(?:def|class) |import |from [\w.]+ import |[A-Z_][A-Z_\d]* = ).*(?:\n(?:[ \t)\]}].*)?$)*",
    re.MULTILINE,
)
_MOST_BLOCKS = 50
# Neither Python 3.11's parser nor its filter of warnings is safe in threads.
_PARSING = threading.Lock()


class _Block(NamedTuple):
    language: str
    code: str
    closed: bool


class Given(NamedTuple):
    """The code of a prompt, apart from the function that is tested."""

    # Imports, constants and helpers, each as source.
    statements: list[str]
    # Functions that it leaves for the reply to write.
    asked: list[str]


def find_code(reply: str, function: str | None = None) -> str | None:
    """The last block that defines the function, or else reads input. Later ones show its use or its output."""
    text = without_thinking(reply).replace("\r\n", "\n")
    blocks = [block for block in _blocks(text) if block.language in ("", *_PYTHON)][-_MOST_BLOCKS:]
    if not blocks and "```" not in text:
        blocks = [_Block("", code, True) for code in re.findall(r"<answer>((?:(?!<answer>).)*)</answer>", text, re.S)]
    sign = rf"(?m)^[ \t]*(?:def +{re.escape(function)}\b|{re.escape(function)} *=[^=])" if function else _READS_INPUT
    fitting = [block for block in blocks if re.search(sign, block.code) and (block.language or _parse(block.code))]
    closed = [block for block in blocks if block.closed]
    chosen = fitting or [block for block in closed if block.language] or [b for b in closed if _acts(b.code)] or closed
    return textwrap.dedent(chosen[-1].code) if chosen and chosen[-1].closed else None


def find_given(prompt: str, function: str) -> Given:
    given = Given([], [])
    for source in _STATEMENT.findall(prompt.replace("\r\n", "\n")):
        for node in _parse(source):
            name = getattr(node, "name", None)
            if isinstance(node, ast.FunctionDef) and all(map(_is_placeholder, node.body)):
                given.asked.append(node.name)
            elif name not in (function, "Solution") and function not in _imported(node):
                given.statements.append(ast.unparse(node))
    return given


def _blocks(text: str) -> Iterator[_Block]:
    at = 0
    while opening := _OPENING.search(text, at):
        fence = opening["fence"].strip() + opening["fence"][-1] + "*"
        closing = re.compile(rf"^[ \t]*{fence}|(?<![`~]){fence}[ \t]*(?=</answer>|$)", re.MULTILINE).search(
            text, opening.end()
        )
        code = text[opening.end() : closing.start() if closing else None]
        yield _Block(opening["language"].lower(), code, bool(closing))
        at = closing.end() if closing else len(text)


def _parse(code: str) -> list[ast.stmt]:
    """Nothing, if it is no Python."""
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            return ast.parse(textwrap.dedent(code)).body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return []


def _acts(code: str) -> bool:
    """Sample output such as `8` is Python too, but calls nothing."""
    return any(isinstance(part, ast.Call) for statement in _parse(code) for part in ast.walk(statement))


def _is_placeholder(statement: ast.stmt) -> bool:
    docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return docstring or isinstance(statement, ast.Pass | ast.Raise)


def _imported(node: ast.stmt) -> list[str]:
    return [alias.asname or alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
