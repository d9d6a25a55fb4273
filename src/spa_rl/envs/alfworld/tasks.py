"""ALFWorld as a recipe's source of tasks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from spa_rl.data.episode import Episode, Grounding, Message, Turn
from spa_rl.data.experts import plain_dialogue
from spa_rl.envs import grounding
from spa_rl.envs.alfworld import dialogue
from spa_rl.envs.alfworld.folders import SPLITS, games_in
from spa_rl.envs.alfworld.game import Game, read_game
from spa_rl.envs.alfworld.room import REFUSAL, WELCOME, Room
from spa_rl.envs.protocol import Step
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest


class AlfWorld(TaskSource):
    title = "ALFWorld"
    settings = ("alfworld.observation",)

    @cached_property
    def tasks(self) -> "Games":
        assert self.recipe.alfworld.games
        return Games(self.recipe.alfworld.games, compact=self.recipe.alfworld.observation == "compact")

    @cached_property
    def splits(self) -> Splits:
        ends = accumulate(map(len, self.tasks.by_split), initial=0)
        test, dev, train = (list(range(*span)) for span in pairwise(ends))
        return Splits(test, dev, train, n_left_out=0)

    def check(self) -> str:
        return f"{super().check()}, which say `{dialogue.PUTTING[self.tasks.dialect]}`"

    def input_digests(self) -> dict[str, str | None]:
        return {"training_games": self.tasks.training_digest}

    def read_experts(self, path: Path, skipped: list[str] | None) -> Iterator[Episode]:
        """Read expert episodes and drop their ids, which come from other people's lists of the games."""
        return (episode.changed(task=None) for episode in super().read_experts(path, skipped))

    def tasks_worded_like(self, episode: Episode) -> Sequence[int]:
        """Many games open alike, and hide their objects in other places. So the dialogue is played in each."""
        alike = self.tasks.tasks_matching(episode.turns[0].observation)
        return [task for task in alike if _goes_as_recorded(self.tasks.open(task), episode.turns)]


class Games:
    """Numbered from the unseen games, through the seen ones, to the training games."""

    stock_phrases = dialogue.STOCK_PHRASES
    # A thing's name with its number, which a small model can then copy in one piece.
    passage_patterns = (r" [a-z]+ \d+",)
    waits = False

    def __init__(self, folder: Path, compact: bool = False) -> None:
        self._compact = compact
        self.by_split = [games_in(folder, split) for split in SPLITS]
        self._paths = [path for paths in self.by_split for path in paths]
        self.dialect = read_game(self._paths[0]).rules.dialect
        self.rules = dialogue.rules(self.dialect)

    @cached_property
    def identity(self) -> dict[str, str]:
        unseen, seen, _ = self.by_split
        return {"environment": f"ALFWorld {digest(*unseen, *seen)}"}

    @cached_property
    def training_digest(self) -> str:
        return digest(*self.by_split[-1])

    def __len__(self) -> int:
        return len(self._paths)

    def open(self, task: int) -> "_Visit":
        game = read_game(self._paths[task])
        if game.rules.dialect != self.dialect:
            raise UserError(
                f"{self._paths[task]} says `{dialogue.PUTTING[game.rules.dialect]}`, and {self._paths[0]} says "
                f"`{dialogue.PUTTING[self.dialect]}`. Take all the splits from one release of ALFWorld."
            )
        return _Visit(game, self._compact)

    def read_dialogue(self, messages: list[Message]) -> list[Turn]:
        turns: list[Turn] = []
        for turn in plain_dialogue(messages):
            shown = dialogue.shown(turn.observation.removeprefix("Observation:").lstrip(), self._compact)
            turns.append(turn.changed(observation=shown if turns else WELCOME + shown.removeprefix(WELCOME)))
            if (said := dialogue.dialect_of(dialogue.command_in(turn.reply) or "")) and said != self.dialect:
                # No `ValueError`, which `skip_bad_records` would pass over one dialogue at a time.
                raise UserError(
                    f"The expert dialogues say `{dialogue.PUTTING[said]}`, and the games take only "
                    f"`{dialogue.PUTTING[self.dialect]}`. A model that learned from them could not win. "
                    "Use dialogues and games of one release of ALFWorld."
                )
        return turns

    def tasks_matching(self, first_observation: str) -> Sequence[int]:
        return self._by_opening.get(_words(first_observation), [])

    @cached_property
    def _by_opening(self) -> dict[str, list[int]]:
        tasks = defaultdict(list)
        for task in range(len(self)):
            tasks[_words(self.open(task).reset())].append(task)
        return tasks


class _Visit:
    preamble = ()

    def __init__(self, game: Game, compact: bool) -> None:
        self._compact = compact
        self._room = Room(game)
        self.source = game.goal.kind

    @property
    def state(self) -> str:
        return hashlib.sha256(self._room.state.encode()).hexdigest()[:12]

    def reset(self) -> str:
        return dialogue.shown(self._room.opening, self._compact)

    def step(self, reply: str) -> Step:
        command = dialogue.command_in(reply)
        if command is None:
            return Step(REFUSAL, grounding.unparseable(None))
        feedback = self._room.step(command)
        refused = Grounding(action=command, parseable=True, valid=False, score=0.0, reason="not admissible")
        check = refused if feedback == REFUSAL else grounding.well_formed(command)
        won = self._room.won
        return Step(dialogue.shown(feedback, self._compact), check, reward=float(won), done=won)

    def close(self) -> None:
        pass


def _goes_as_recorded(visit: _Visit, turns: Sequence[Turn]) -> bool:
    return all(visit.step(turn.reply).observation == after.observation for turn, after in pairwise(turns))


def _words(text: str) -> str:
    return " ".join(text.split())
