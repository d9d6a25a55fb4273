"""The episodes, in the compact form that `report.js` reads."""

import base64
import gzip
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile, zip_longest
from typing import Any

from spa_rl.data.episode import Episode, Turn
from spa_rl.data.images import Image, data_url, with_bare_marks
from spa_rl.report.causes import causes_of
from spa_rl.report.findings import Finding

_THUMBNAIL_SIDE = 384

Entry = dict[str, Any]
# An episode, and for each name a figure for each of its turns.
Audited = tuple[Episode, Mapping[str, Sequence[float]]]


def viewer_data(
    sides: Mapping[str, Sequence[Episode]],
    training: Mapping[int, Sequence[Episode]],
    log: Sequence[Mapping[str, Any]],
    findings: Sequence[Finding],
    audited: Sequence[Audited],
    on_shop: bool,
) -> str:
    """Pack the episodes as gzipped JSON in base 64, so no text is taken for markup. Equal texts are stored once."""
    packer = _Packer([*chain(*sides.values(), *training.values()), *(episode for episode, _ in audited)], on_shop)
    data = {
        "test": list(_test_entries(sides, packer)),
        "training": list(_training_entries(training, log, packer)),
        "audited": list(_audited_entries(audited, packer)),
        "findings": [{"word": finding.words[0], "tasks": finding.failing_tasks} for finding in findings],
        "texts": list(packer.texts),
        "images": {image.hash: _thumbnail(image) for image in packer.images},
    }
    return base64.b64encode(gzip.compress(json.dumps(data).encode(), 6, mtime=0)).decode()


class _Packer:
    def __init__(self, episodes: Sequence[Episode], on_shop: bool) -> None:
        self.texts: dict[str, int] = {}
        self.images = dict.fromkeys(image for episode in episodes for image in episode.images.values())
        self._on_shop = on_shop
        openings = {with_bare_marks(episode.turns[0].observation) for episode in episodes if episode.turns}
        self._instructions = _without_frame(openings)

    def entry(self, address: str, label: str, sides: Mapping[str, Episode]) -> Entry:
        episodes = list(sides.values())
        opening = next((episode.turns[0].observation for episode in episodes if episode.turns), "")
        return {
            "id": address,
            "label": label,
            "task": episodes[0].task,
            "instruction": self._text(self._instructions.get(with_bare_marks(opening), "")),
            "parting": _parting(*episodes) if len(episodes) == 2 else None,
            "sides": [self._side(name, episode) for name, episode in sides.items()],
        }

    def _side(self, name: str, episode: Episode) -> dict[str, Any]:
        return {
            "name": name,
            "score": _points(episode.outcome),
            "solved": episode.succeeded,
            "causes": causes_of(episode, self._on_shop) if episode.task is not None else [],
            "error": episode.error or episode.crash,
            "judgement": episode.judgement,
            "turns": [self._turn(turn) for turn in episode.turns],
        }

    def _turn(self, turn: Turn) -> list[Any]:
        """Pack a turn. The figures are in the order of `FIGURES` in `report.js`."""
        check = turn.grounding
        fault = "cut off" if turn.cut_off else check.reason if check and not check.valid else ""
        return [
            *map(self._text, (_shown_text(turn), turn.reply, fault, _history_note(turn))),
            _points(turn.progress),
            check and round(check.score, 2),
            _points(getattr(turn, "env_reward", None)),
            _points(turn.reward),
            turn.advantage and round(turn.advantage, 3),
        ]

    def _text(self, value: str) -> int:
        return self.texts.setdefault(value, len(self.texts))


def _shown_text(turn: Turn) -> str:
    """Return the observation or, for an agent program's call, the messages that the call adds to its context."""
    return "\n\n".join(f"[{message.role}]\n{message.as_text}" for message in turn.messages) or turn.observation


def _history_note(turn: Turn) -> str:
    """Say what the model saw of the earlier turns, if that was not all of them."""
    if turn.new_row:
        saw = f"turn {turn.parent + 1} with its context, and then" if isinstance(turn.parent, int) else "only"
        return f"A new row began, because {turn.new_row}. The model saw {saw} the messages below."
    if turn.parent is not None or not turn.recalled:
        return ""
    numbers = [number + 1 for number in turn.recalled[1:]]
    if not numbers:
        return "The model saw the task, and no earlier turn."
    turns = f"turn {numbers[0]}" if len(numbers) == 1 else f"turns {numbers[0]} to {numbers[-1]}"
    return f"The model saw the task and {turns}."


def _test_entries(sides: Mapping[str, Sequence[Episode]], packer: _Packer) -> Iterator[Entry]:
    paired: dict[tuple[int | None, int], dict[str, Episode]] = defaultdict(dict)
    for name, episodes in sides.items():
        for episode in episodes:
            paired[episode.task, episode.rollout][name] = episode
    several = any(rollout for _, rollout in paired)
    for (task, rollout), both in paired.items():
        label = f"Task {task}, rollout {rollout + 1}" if several else f"Task {task}"
        yield packer.entry(f"{task}.{rollout + 1}", label, both)


def _training_entries(
    rounds: Mapping[int, Sequence[Episode]], log: Sequence[Mapping[str, Any]], packer: _Packer
) -> Iterator[Entry]:
    offline = {line["round"] for line in log if line.get("source") == "stored"}
    for number, episodes in rounds.items():
        name = f"Round {number}, stored" if number in offline else f"Round {number}"
        seen: Counter[int | None] = Counter()
        for episode in episodes:
            seen[episode.task] += 1
            label = f"{name}, task {episode.task}" if episode.task is not None else name
            address = f"{number}.{episode.task}.{seen[episode.task]}"
            yield packer.entry(address, label, {name: episode}) | {"round": number}


def _audited_entries(audited: Sequence[Audited], packer: _Packer) -> Iterator[Entry]:
    for episode, figures in audited:
        entry = packer.entry(str(episode.task), f"Dev task {episode.task}", {"Baseline": episode})
        entry["sides"][0]["audit"] = {name: list(map(_points, turns)) for name, turns in figures.items()}
        yield entry


def _parting(first: Episode, second: Episode) -> int | None:
    """The first turn at which they act differently. Two thoughts that lead to one action are no difference."""
    actions = (
        [(turn.grounding and turn.grounding.action) or turn.reply for turn in episode.turns]
        for episode in (first, second)
    )
    return next((number for number, (one, other) in enumerate(zip_longest(*actions)) if one != other), None)


def _without_frame(openings: set[str]) -> dict[str, str]:
    """Remove from each first observation the lines, or parts between [markers], that all of them begin or end with."""
    parts = {opening: re.split(r"(\n|\[\w+\])", opening) for opening in openings}
    head = _count_shared(parts.values())
    tail = _count_shared(map(reversed, parts.values()))
    return {opening: "".join(own[head : len(own) - tail]).strip() or opening for opening, own in parts.items()}


def _count_shared(sequences: Iterable[Iterable[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _thumbnail(image: Image) -> str:
    picture = image.open()
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    stream = io.BytesIO()
    picture.save(stream, "WEBP", quality=80)
    return data_url(stream.getvalue(), "webp")


def _points(reward: float | None) -> float | None:
    return None if reward is None else round(100 * reward, 1)
