"""Comparing any number of evaluations with the first one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from spa_rl.eval.compare import Evaluation, compare_evaluations
from spa_rl.eval.formats import as_csv, latex, markdown, save_figure
from spa_rl.eval.metrics import COMPLETION_TIME
from spa_rl.eval.reference_scores import table_rows
from spa_rl.eval.tables import small_print, table_note, verdict, with_losses
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_text

_TEXT_FILES = {".md": "markdown", ".csv": "csv", ".tex": "latex", ".json": "json"}
_FIGURE_FILES = (".pdf", ".svg", ".png")


@dataclass
class Lineup:
    names: Sequence[str]
    evaluations: Sequence[Evaluation]

    @cached_property
    def comparisons(self) -> list[dict[str, Any]]:
        return [compare_evaluations(self.evaluations[0], other) for other in self.evaluations[1:]]

    @property
    def rows(self) -> list[list[str]]:
        """Two stand side by side, on every metric. More get a row each."""
        if len(self.evaluations) == 2:
            first, second = self.evaluations
            return table_rows(self.comparisons[0], first, second, *self.names)
        sizes = [
            k for k in dict.fromkeys(k for one in self.evaluations for k in one.metrics.get("pass_at", {})) if k != "1"
        ]
        rows = [["", "Score", "Change", "95% interval", "Task completion %", *(f"pass@{k} %" for k in sizes)]]
        for name, evaluation, comparison in zip(self.names, self.evaluations, [None, *self.comparisons], strict=True):
            metrics = evaluation.metrics
            change = ["", ""]
            if comparison:
                delta, low, high = (f"{100 * comparison[key]:+.1f}" for key in ("delta", "ci_low", "ci_high"))
                change = [delta, f"{low} to {high}"]
            rates = [metrics["task_completion_rate"], *(metrics.get("pass_at", {}).get(k) for k in sizes)]
            cells = ["-" if rate is None else f"{100 * rate:.1f}" for rate in rates]
            name = with_losses(name, metrics.get("n_harness_errors"))
            rows.append([name, f"{100 * metrics['avg_reward']:.1f}", *change, *cells])
        return rows

    @property
    def verdicts(self) -> str:
        lines = [table_note(self.comparisons[0])] if len(self.comparisons) == 1 else []
        for name, comparison in zip(self.names[1:], self.comparisons, strict=True):
            if len(self.comparisons) > 1:
                lines.append(f"{name}, against {self.names[0]}:")
            lines += [small_print(comparison), verdict(comparison)]
        if len(self.comparisons) > 1:
            lines.append("Each interval stands alone: none is corrected for the number of comparisons.")
        return "\n".join(lines)

    def as_text(self, kind: str) -> str:
        if kind == "json":
            whole = (
                self.comparisons[0] if len(self.comparisons) == 1 else {"version": 1, "comparisons": self.comparisons}
            )
            return json.dumps(whole, indent=2)
        if kind == "csv":
            return as_csv(self._numbers())
        return markdown(self.rows) if kind == "markdown" else latex(self.rows)

    def write(self, path: Path) -> None:
        suffix = path.suffix.lower()
        if suffix in _FIGURE_FILES:
            save_figure(self._figure(), path)
        elif suffix in _TEXT_FILES:
            write_text(path, self.as_text(_TEXT_FILES[suffix]) + "\n")
        else:
            raise UserError(
                f"Cannot write {path}. End its name in one of: {', '.join([*_TEXT_FILES, *_FIGURE_FILES])}."
            )

    def _numbers(self) -> list[list[object]]:
        """A line for each evaluation and metric, unrounded."""
        rows: list[list[object]] = [["name", "metric", "value", "change", "ci_low", "ci_high"]]
        for name, evaluation, comparison in zip(self.names, self.evaluations, [None, *self.comparisons], strict=True):
            for key in (*self.comparisons[0]["changes"], COMPLETION_TIME, "n_harness_errors"):
                change = comparison["changes"].get(key, {}) if comparison else {}
                rows.append([name, key, evaluation.metrics.get(key), *map(change.get, ("delta", "ci_low", "ci_high"))])
            for k, rate in evaluation.metrics.get("pass_at", {}).items():
                rows.append([name, f"pass@{k}", rate, None, None, None])
        return rows

    def _figure(self) -> Any:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(5.5, 1.1 + 0.4 * len(self.comparisons)), layout="constrained")
        axes = figure.add_subplot()
        for row, comparison in enumerate(self.comparisons):
            axes.plot([100 * comparison["ci_low"], 100 * comparison["ci_high"]], [row, row], "|-", color="C0")
            axes.plot(100 * comparison["delta"], row, "o", color="C0")
        axes.axvline(0, color="grey", linestyle=":")
        axes.set_yticks(range(len(self.comparisons)), self.names[1:], parse_math=False)
        axes.set_ylim(len(self.comparisons) - 0.5, -0.5)
        axes.set_xlabel(
            f"Score less that of {self.names[0]}, with its paired 95% interval", parse_math=False, wrap=True
        )
        axes.spines[["top", "right"]].set_visible(False)
        return figure
