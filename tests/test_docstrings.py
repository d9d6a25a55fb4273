"""A docstring's first sentence must make sense alone."""

import ast
import re
from pathlib import Path

import spa_rl

PRONOUNS = """it its they them their those these this that we our you your one ones another others other each either
    neither both some any none all what which who whose whatever""".split()
PREPOSITIONS = """of for from in into on at by to with without within as after before between under over above below
    through during until beside per across against among about inside outside like less""".split()


def public_definitions(node):
    yield node
    for child in node.body if isinstance(node, ast.Module | ast.ClassDef) else ():
        if isinstance(child, ast.FunctionDef | ast.ClassDef) and not re.match("_[^_]", child.name):
            yield from public_definitions(child)


def test_few_docstrings_open_with_a_pronoun_or_a_preposition_and_every_protocol_has_one():
    modules = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(spa_rl.__file__).parent.rglob("*.py")]
    nodes = [node for module in modules for node in public_definitions(module)]
    texts = [text for node in nodes if (text := ast.get_docstring(node))]
    unclear = [text for text in texts if re.search(r"[\w`']+", text)[0].lower() in PRONOUNS + PREPOSITIONS]
    print(f"{len(unclear)} of {len(texts)}")
    assert len(unclear) < 0.08 * len(texts)
    protocols = [node for node in nodes if "Protocol" in map(ast.unparse, getattr(node, "bases", ()))]
    assert protocols and [node.name for node in protocols if not ast.get_docstring(node)] == []
