"""A table as Markdown, CSV or LaTeX. The headings are its first row, and whatever a cell holds stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spa_rl.runtime.files import atomic_file

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


def markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(map(_markdown_cell, line)) + " |" for line in lines)


def _markdown_cell(cell: str) -> str:
    """Escape a cell for Markdown. An underscore inside a word is no markup, so run names stay readable."""
    escaped = re.sub(r"[\\|`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.splitlines()))
    return html.escape(escaped, quote=False)


def latex(rows: list[list[str]]) -> str:
    """Write a LaTeX table, which needs the booktabs package."""
    heading, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([opening, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _latex_cell(cell: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in " ".join(cell.splitlines()))


def as_csv(rows: Sequence[Sequence[object]]) -> str:
    """Numbers go in as numbers. A spreadsheet would run text that starts like a formula."""
    lines = []
    for row in rows:
        cells = (f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell for cell in row)
        # The writer quotes a carriage return only if its own line ending has one.
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(cells)
        lines.append(line.getvalue().removesuffix("\r\n"))
    return "\n".join(lines)


def save_figure(figure: Any, path: Path) -> None:
    from matplotlib import rc_context

    # Publishers refuse matplotlib's usual Type 3 fonts.
    with atomic_file(path) as draft, rc_context({"pdf.fonttype": 42}):
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=100)
