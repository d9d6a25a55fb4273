"""The record of a round: its episodes, its line on the console, and its line in `log.jsonl`."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from transformers import PreTrainedModel

from spa_rl.data.episode import Episode, append_episodes, write_episodes
from spa_rl.data.group import Group, episodes_in
from spa_rl.eval.metrics import environment_metrics, means_of, scores_by_source
from spa_rl.models.utilization import utilization
from spa_rl.rollout.producer import ProducerLink
from spa_rl.rollout.worker import ending_metrics
from spa_rl.runtime import progress, world
from spa_rl.runtime.console import say
from spa_rl.runtime.files import write_json
from spa_rl.runtime.folders import atomic_folder
from spa_rl.runtime.log import LATEST_ROUND, Metrics, describe_round, log_metrics
from spa_rl.trainers.rl.dev_checks import DevChecks


def episode_metrics(groups: Sequence[Group], online: bool, by_environment: bool) -> Metrics:
    """Describe a round's episodes, which have their step rewards."""
    sampled = [episode for group in groups for episode in group.sampled]
    usable = episodes_in(groups)
    metrics: Metrics = {"source": "live", **ending_metrics(sampled)} if online else {"source": "stored"}
    if usable:
        metrics["training_return"] = fmean(sum(episode.step_rewards) for episode in usable)
        metrics["reply_tokens"] = fmean(len(turn.reply_ids) for episode in usable for turn in episode.turns)
        metrics |= means_of(environment_metrics(usable), usable)
    if outcomes := [episode.outcome for episode in usable if episode.outcome is not None]:
        metrics["outcome"] = fmean(outcomes)
    if by_environment:
        metrics |= scores_by_source(usable, "outcome")
        counts = Counter(episode.source for episode in sampled if episode.source)
        metrics |= {f"sampled/{name}": count for name, count in sorted(counts.items())}
    return metrics | {"sampled": len(sampled)}


def staleness_metrics(trained: Sequence[Episode], version: int) -> Metrics:
    """Return by how many rounds the oldest trained token, and the mean one, lag behind the policy."""
    ages = [version - sampled_by for episode in trained for sampled_by in episode.turn_versions]
    lengths = [len(turn.reply_ids) for episode in trained for turn in episode.turns]
    return {"staleness": max(ages, default=0), "mean_staleness": fmean(ages, lengths) if ages else 0.0}


def write_round(out: Path, number: int, episodes: Sequence[Episode], keep: bool) -> None:
    """Replace the latest round's episodes on disk. With `keep`, also add them to those that stay."""
    if not world.IS_MAIN:
        return
    with atomic_folder(out / LATEST_ROUND) as folder:
        write_episodes(folder, episodes)
        write_json(folder / "round.json", {"version": 1, "round": number})
    if keep:
        append_episodes(out, episodes)


def announce_round(line: Metrics) -> None:
    for work in progress.under_way[:1]:
        say(f"  {describe_round(line)}, {work.done}/{work.total} episodes, {work.time_left}")


class RoundLog:
    """Writes the lines in order. A line that is to have a dev score waits for it, and so do the lines after it."""

    def __init__(self, out: Path, dev: DevChecks | None) -> None:
        self._out = out
        self._dev = dev
        self._lines: list[Metrics] = []
        self._dev_metrics: Metrics = {}

    def add(self, line: Metrics) -> None:
        self._lines.append(line)
        if not (self._dev and self._dev.must_wait()):
            self.flush()

    def flush(self) -> None:
        """Write all lines. The trainer waits for a dev check that is under way, while the producer goes on."""
        self.finish_dev_check()
        if self._dev_metrics:
            first = self._lines[0]
            first |= self._dev_metrics
            share = f", and {first['gradient_share']:.0%} of groups gave a gradient" if first["round"] else ""
            say(f"  round {first['round']}: dev score {100 * first['dev_score']:.1f} of 100{share}")
        for line in self._lines:
            log_metrics(self._out, **line)
        self._lines = []
        self._dev_metrics = {}

    def finish_dev_check(self) -> None:
        if self._dev:
            self._dev_metrics |= self._dev.finish()


class RoundClock:
    """Measures where a round's seconds go, as rank 0 sees them."""

    def __init__(self, link: ProducerLink | None) -> None:
        self._link = link
        self._started = time.monotonic()
        self._idle_before = link.idle_seconds if link else 0.0
        self._seconds = dict.fromkeys(("sampling", "environment", "training", "waiting"), 0.0)

    @contextmanager
    def training(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds["training"] += time.monotonic() - started

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Time a call to the producer. If that works in the background, the time counts as waiting."""
        link = self._link
        started = time.monotonic()
        stepped = link.environment_seconds if link else 0.0
        yield
        if link and not link.in_background:
            spent = time.monotonic() - started
            in_environment = min(link.environment_seconds - stepped, spent)
            self._seconds["environment"] += in_environment
            self._seconds["sampling"] += spent - in_environment

    def metrics(self, model: PreTrainedModel, trained: Sequence[Episode], passes: int) -> dict[str, float]:
        """Return the round's times.

        Anything that was not timed, such as credit, counts as waiting, so the parts add up.
        """
        seconds = self._seconds
        whole = time.monotonic() - self._started
        seconds["waiting"] += whole - sum(seconds.values())
        if self._link and self._link.in_background:
            rollouts_waited = min(self._link.idle_seconds - self._idle_before, whole)
        else:
            rollouts_waited = seconds["training"] + seconds["waiting"]
        times = {"seconds": whole, **{f"seconds_{name}": own for name, own in seconds.items()}}
        times["rollouts_waited_seconds"] = rollouts_waited
        a_pass = seconds["training"] / passes
        speed = {"tokens_per_second": round(sum(episode.n_tokens for episode in trained) / a_pass)} if trained else {}
        return {name: round(own, 3) for name, own in times.items()} | speed | utilization(model, trained, a_pass)
