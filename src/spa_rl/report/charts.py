"""The report's curves, as SVG."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Log = Sequence[dict[str, Any]]

_MOST_POINTS = 200
_CURVES = [
    ("SFT loss", "sft", "step", {"loss": "loss"}),
    ("Estimator's squared error", "prm", "step", {"loss": "loss"}),
    (
        "PPO",
        "ppo",
        "round",
        {"outcome": "true outcome", "training_return": "training reward", "dev_score": "dev score"},
    ),
    ("PPO's distance from the baseline", "ppo", "round", {"kl": "KL a token"}),
    ("Share of groups with a gradient", "ppo", "round", {"gradient_share": "share"}),
]


def draw(logs: Mapping[str, Log], audit: dict[str, Any] | None) -> dict[str, str]:
    """Each title, with its picture in base 64."""
    return {title: _picture(title, axes) for title, axes in _charts(logs, audit)}


def _charts(logs: Mapping[str, Log], audit: dict[str, Any] | None) -> Iterator[tuple[str, Axes]]:
    for title, stage, clock, series in _CURVES:
        axes = _new_axes()
        for key, label in series.items():
            if points := [(line[clock], line[key]) for line in logs[stage] if line.get(key) is not None]:
                spans = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
                x, y = np.transpose([span.mean(axis=0) for span in spans])
                axes.plot(x, y, "o-" if len(x) < 15 else "-", label=label, markersize=3, linewidth=1.4)
        if axes.lines:
            axes.set_xlabel(clock)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            if len(series) > 1:
                axes.legend(frameon=False, fontsize="small")
            yield title, axes
    if audit:
        axes = _new_axes()
        axes.plot(*zip(*((row["predicted"], row["actual"]) for row in audit["calibration"]), strict=True), "o-")
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.set(xlabel="predicted reward, on held-out tasks", ylabel="true reward")
        yield "Estimator's calibration" + ("" if audit["r2"] is None else f" (R² {audit['r2']:.2f})"), axes


def _new_axes() -> Axes:
    axes = Figure(figsize=(4.2, 2.7), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _picture(title: str, axes: Axes) -> str:
    axes.set_title(title, fontsize="medium", loc="left", fontweight="bold")
    figure = axes.get_figure(root=True)
    picture = io.BytesIO()
    assert figure
    # With no date and no random ids, the same run gives the same page.
    with rc_context({"svg.hashsalt": "report"}):
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()
