"""A visit written down as it is played, by a script or by a person, so that it can serve as expert data."""

import json
import os
from pathlib import Path
from typing import Any

from spa_rl.data.episode import Turn
from spa_rl.envs.webshop.actions import require_short
from spa_rl.envs.webshop.session import Session
from spa_rl.envs.webshop.tasks import WebShopEnv
from spa_rl.runtime.errors import UserError

# A thought, if the agent gives one, and an action.
Move = tuple[str | None, str]


class Transcript:
    """Always in the `text` mode. A run brings expert data to its own mode."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.turns: list[Turn] = []
        self._env = WebShopEnv(session)
        self._observation = self._env.reset()

    def play(self, action: str, thought: str | None = None) -> None:
        require_short(action)
        reply = f"Thought: {thought}\nAction: {action}" if thought else f"Action: {action}"
        step = self._env.step(reply)
        self.turns.append(Turn(observation=self._observation, reply=reply, grounding=step.grounding))
        self._observation = step.observation

    def as_record(self, source: str) -> dict[str, Any]:
        """Return the visit as a record in the layout of `webshop_sft.json`."""
        conversation = [
            {"from": speaker, "value": text}
            for turn in self.turns
            for speaker, text in (("human", turn.observation), ("gpt", turn.reply))
        ]
        return {"id": self.session.task, "conversations": conversation, "reward": self.session.reward, "source": source}


class ExpertFile:
    """JSON Lines that people's finished episodes are added to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._append("")
        with path.open("rb") as stream:
            first = stream.read(1)
            stream.seek(max(path.stat().st_size - 1, 0))
            if first and (first, stream.read(1)) != (b"{", b"\n"):
                raise UserError(f"{path} is not whole JSON Lines, so episodes cannot be added. Name another file.")

    def add(self, transcript: Transcript) -> None:
        self._append(json.dumps(transcript.as_record("person")) + "\n")

    def _append(self, text: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            whole = self._path.stat().st_size
            try:
                with self._path.open("a", encoding="utf-8") as stream:
                    stream.write(text)
            except OSError:
                os.truncate(self._path, whole)  # Half a line would spoil the next one too.
                raise
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {error.strerror}. Name another file.") from error
