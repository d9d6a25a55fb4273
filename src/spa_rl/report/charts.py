"""The report's curves, as SVG."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Log = Sequence[dict[str, Any]]

_MOST_POINTS = 200
# With no random ids, the same run gives the same page. Text left as text is quicker to draw, and smaller.
_STYLE: dict[Any, Any] = {"svg.hashsalt": "report", "svg.fonttype": "none"}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    # In base 64.
    picture: str


@dataclass(frozen=True)
class _Curves:
    title: str
    caption: str
    # The log's keys, with their labels.
    series: dict[str, str]
    scale: float = 1
    stage: str = "ppo"


_CURVES = [
    _Curves("SFT loss", "Cross-entropy on the experts' replies.", {"loss": ""}, stage="sft"),
    _Curves(
        "Estimator's loss",
        "The squared error of the predicted reward, on a scale from 0 to 1.",
        {"loss": ""},
        stage="prm",
    ),
    _Curves(
        "Score during {algorithm}",
        "The score of a round's own episodes, the reward that training saw for them, and the score on dev tasks.",
        {"outcome": "true score", "training_return": "training reward", "dev_score": "dev score"},
        100,
    ),
    _Curves("KL per token", "How far the policy is from the baseline, on the round's replies.", {"kl": ""}),
    _Curves("Groups with a gradient, %", "Groups whose episodes differed in reward.", {"gradient_share": ""}, 100),
    _Curves(
        "Entropy", "How uncertain the policy is of its next token. Near 0, it has stopped exploring.", {"entropy": ""}
    ),
    _Curves("Gradient norm", "The size of the gradient before clipping.", {"grad_norm": ""}),
    _Curves("Clipped, %", "Tokens whose update was held back by the clip.", {"clipped_share": ""}, 100),
    _Curves("Learning rate", "The step size of the policy's optimizer.", {"learning_rate": ""}),
    _Curves("Reply length", "The mean number of tokens in a reply.", {"reply_tokens": ""}),
    _Curves("Seconds per round", "The time that each round took.", {"seconds": ""}),
    _Curves(
        "Where the time goes",
        "The seconds of each round, by what the trainer was doing.",
        {f"seconds_{part}": part for part in ("sampling", "environment", "training", "waiting")},
    ),
    _Curves(
        "Rollouts' wait",
        "Seconds of each round in which sampling waited for the trainer.",
        {"rollouts_waited_seconds": ""},
    ),
    _Curves("Tokens per second", "The speed of the update.", {"tokens_per_second": ""}),
    _Curves("SFT's GPU utilization, %", "The share of the card's peak.", {"gpu_utilization": ""}, 100, "sft"),
    _Curves("GPU utilization, %", "The share of the card's peak.", {"gpu_utilization": ""}, 100),
]


def draw(logs: Mapping[str, Log], audit: dict[str, Any] | None, algorithm: str) -> list[Chart]:
    score = replace(_CURVES[2], title=_CURVES[2].title.format(algorithm=algorithm))
    every = [*_CURVES[:2], score, *_curves_of_environments(logs["ppo"]), *_CURVES[3:]]
    with rc_context(_STYLE):
        drawn = [chart for curves in every if (chart := _draw_curves(curves, logs[curves.stage]))]
        return drawn + ([_draw_calibration(audit)] if audit else [])


def _curves_of_environments(log: Log) -> list[_Curves]:
    """A run that mixes environments has a chart for each."""
    names = dict.fromkeys(key.partition("/")[2] for line in log for key in line if key.startswith("dev_score/"))
    caption = "The score of a round's own episodes in this environment, and the score on its dev tasks."
    return [
        _Curves(f"Score in {name}", caption, {f"outcome/{name}": "true score", f"dev_score/{name}": "dev score"}, 100)
        for name in names
    ]


def last_stored_round(log: Log) -> int:
    """Stored rounds come first. 0 if there are none."""
    return max((line["round"] for line in log if line.get("source") == "stored"), default=0)


def _draw_curves(curves: _Curves, log: Log) -> Chart | None:
    clock = "round" if curves.stage == "ppo" else "step"
    found = {
        key: np.array(pairs, float)
        for key in curves.series
        if (pairs := [(line[clock], curves.scale * line[key]) for line in log if line.get(key) is not None])
    }
    if not found:
        return None
    axes = _new_axes()
    last_stored = last_stored_round(log)
    height = np.ptp(np.concatenate(list(found.values()))[:, 1])
    for number, (key, points) in enumerate(found.items()):
        # A curve is drawn wider for each later curve that lies on it, so that it shows on both sides of them.
        width = 1.5 + 2.5 * sum(_coincide(points, later, height) for later in list(found.values())[number + 1 :])
        # Stored and live rounds measure different episodes, so no line joins them. Dev tasks are always the same.
        cut = 0 if key == "dev_score" else int((points[:, 0] <= last_stored).sum())
        for part in filter(len, (points[:cut], points[cut:]) if last_stored else (points,)):
            spans = np.array_split(part, min(len(part), _MOST_POINTS))
            x, y = np.transpose([span.mean(axis=0) for span in spans])
            style = "o-" if len(x) < 15 else "-"
            axes.plot(x, y, style, color=f"C{number}", label=curves.series[key], markersize=width + 2, linewidth=width)
    if last_stored:
        _mark_stored(axes, last_stored)
    axes.set_xlabel(clock)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if len(curves.series) > 1:
        _add_legend(axes)
    return Chart(curves.title, curves.caption, _picture(axes))


def _coincide(points: np.ndarray, others: np.ndarray, height: float) -> bool:
    """Whether one curve would hide a quarter or more of the other."""
    gaps = np.abs(np.interp(points[:, 0], *others.T) - points[:, 1])
    return bool((gaps <= 0.02 * height).mean() >= 0.25)


def _mark_stored(axes: Axes, last: int) -> None:
    left = min(axes.get_xlim()[0], 0.5)
    axes.axvspan(left, last + 0.5, color="#e6e9ef", linewidth=0, zorder=0)
    axes.set_xlim(left=left)
    axes.text(0, 1.02, "stored", transform=axes.transAxes, fontsize="small", color="#566072")


def _add_legend(axes: Axes) -> None:
    """Put the legend below the axes, where it hides no line."""
    lines = {str(line.get_label()): line for line in axes.lines}
    axes.figure.subplots_adjust(bottom=0.29)
    axes.figure.legend(
        lines.values(),
        lines,
        loc="lower center",
        ncols=4,
        frameon=False,
        fontsize="small",
        handlelength=1,
        columnspacing=1,
        handletextpad=0.4,
    )


def _draw_calibration(audit: dict[str, Any]) -> Chart:
    axes = _new_axes()
    axes.plot(*([100 * row[key] for row in audit["calibration"]] for key in ("predicted", "actual")), "o-")
    axes.plot([0, 100], [0, 100], ":", color="grey")
    axes.set(xlabel="predicted score", ylabel="true score")
    title = "Estimator's calibration" + ("" if audit["r2"] is None else f" (R² {audit['r2']:.2f})")
    return Chart(title, "On held-out tasks. A perfect estimator follows the dotted line.", _picture(axes))


def _new_axes() -> Axes:
    # Fixed margins, since a layout engine would draw each chart twice.
    axes = Figure(figsize=(4.2, 2.5)).add_subplot()
    axes.figure.subplots_adjust(left=0.16, right=0.97, bottom=0.19, top=0.92)
    axes.spines[["top", "right"]].set_visible(False)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:g}")
    return axes


def _picture(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    picture = io.BytesIO()
    assert figure
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()
