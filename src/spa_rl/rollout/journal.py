"""Episodes written down as they end, so that an interrupted stage loses none."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from spa_rl.data.episode import Episode, with_images
from spa_rl.data.images import store_images, stored_images
from spa_rl.runtime import world
from spa_rl.runtime.folders import RESUME


class Journal:
    def __init__(self, out: Path) -> None:
        self._folder = out / RESUME

    def read(self) -> list[Episode]:
        """Read the finished episodes of every rank. An episode with a cut line or a harness error is played again."""
        episodes = []
        for path in sorted(self._folder.glob("episodes-*.jsonl")):
            with path.open("rb") as lines:
                episodes += [episode for line in lines if (episode := _whole(line)) and episode.outcome is not None]
        return with_images(episodes, stored_images(self._folder))

    def add(self, episodes: Iterable[Episode]) -> None:
        """Count these as finished, unless they are already."""
        known = {(episode.task, episode.rollout) for episode in self.read()}
        list(self.keep(episode for episode in episodes if (episode.task, episode.rollout) not in known))

    def clear(self) -> None:
        for path in self._folder.glob("episodes-*.jsonl"):
            path.unlink()

    def keep(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        for episode in episodes:
            self._folder.mkdir(exist_ok=True)
            store_images(self._folder, episode.images)
            with (self._folder / f"episodes-{world.RANK}.jsonl").open("a", encoding="utf-8") as stream:
                stream.write("\n" + episode.model_dump_json())
            yield episode


def _whole(line: bytes) -> Episode | None:
    try:
        return Episode.model_validate_json(line)
    except ValidationError:
        return None
