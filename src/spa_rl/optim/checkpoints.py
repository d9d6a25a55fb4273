"""A trainer's checkpoints: when to save one, keeping only the last, and saving before a signal stops the run."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypeVar

from pydantic import BaseModel

from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import STOP_ASKED, StopAsked, UserError
from spa_rl.runtime.files import read_json, validate, write_json
from spa_rl.runtime.folders import RESUME, flush
from spa_rl.runtime.integrity import lengths_in, require_whole
from spa_rl.runtime.log import log_metrics

Batch = TypeVar("Batch")

_RECORD_FILE = "checkpoint.json"
# In a finished stage: its checkpoint from the end, from which it can be trained on.
LAST = "last"


class _Record(BaseModel):
    version: Literal[1] = 1
    step: int
    ranks: int
    # In bytes. What they gained after the checkpoint will be written again.
    logs: dict[str, int]
    state: dict[str, Any]
    lengths: dict[str, int] = {}


class Checkpoints:
    """Every rank makes the same calls. `step` and `state` are those of the `latest` one, if there is any."""

    def __init__(self, out: Path, minutes: float) -> None:
        self._out = out
        self._minutes = minutes
        self._stopping = False
        STOP_ASKED.clear()  # A program may train again after an earlier call was stopped.
        self.latest = ranks.run_on_rank_zero(self._roll_back)
        record = _read_record(self.latest) if self.latest else None
        self.step, self.state = (record.step, record.state) if record else (0, {})
        if record:
            say(f"  Continuing from step {record.step}.")

    def __enter__(self) -> Self:
        self._last_save = time.monotonic()
        catching = self._minutes and threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if catching else ()
        self._usual = {number: signal.signal(number, self._ask_to_stop) for number in numbers}
        return self

    def __exit__(self, error_kind: object, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)
        if error_kind is StopAsked:
            say(f"Stopped before this step could end. The same command continues from {self.latest or 'the start'}.")
        if error_kind is StopAsked or (self._stopping and not error_kind):
            raise KeyboardInterrupt

    def after(
        self, step: int, write: Callable[[Path], dict[str, Any] | None], prepare: Callable[[], None] = lambda: None
    ) -> None:
        """`write` fills a folder, and may return more state as JSON. Work that is no writing belongs in `prepare`."""
        due = 0 < 60 * self._minutes <= time.monotonic() - self._last_save
        due, stopping = map(any, zip(*ranks.gather((due, self._stopping)), strict=True))
        if due or stopping:
            prepare()
        if stopping:
            self.save_and_stop(step, write)
        if due:
            self._save(step, write)

    def save_and_stop(self, step: int, write: Callable[[Path], dict[str, Any] | None]) -> NoReturn:
        if not self.latest or self.latest.name != f"step-{step}":
            self._save(step, write)
        say(f"Saved at step {step}. The same command continues from there.")
        raise KeyboardInterrupt

    def keep_last(self, step: int, write: Callable[[Path], dict[str, Any] | None]) -> None:
        """A copy, so that a stop before the stage is whole still finds it."""
        if not self.latest or self.latest.name != f"step-{step}":
            self._save(step, write)
        ranks.run_on_rank_zero(lambda: shutil.copytree(str(self.latest), self._out / LAST, dirs_exist_ok=True))

    def _ask_to_stop(self, number: int, _: object) -> None:
        # A launcher may pass on a signal that its ranks have had already, so only a person's second Ctrl-C insists.
        if self._stopping and number == signal.SIGINT and not world.LAUNCHED:
            raise KeyboardInterrupt
        if not self._stopping and world.IS_MAIN:
            os.write(2, b"\nSaving when this step ends. Ctrl-C stops at once.\n")
        self._stopping = True
        STOP_ASKED.set()

    def _save(self, step: int, write: Callable[[Path], dict[str, Any] | None]) -> None:
        draft = self._out / RESUME / "draft"
        folder = self._out / RESUME / f"step-{step}"
        try:
            draft.mkdir(parents=True, exist_ok=True)
            state = write(draft) or {}
            ranks.gather(None)
            ranks.run_on_rank_zero(lambda: self._finish(draft, folder, step, state))
        except Exception as error:  # torch, safetensors and DeepSpeed each have their own for a failed write.
            free = shutil.disk_usage(self._out).free
            shutil.rmtree(draft, ignore_errors=True)
            kept = f"{self.latest} is unharmed" if self.latest else "There is no earlier one"
            if ranks.is_loss_of_a_rank(error):
                raise UserError(
                    f"Another rank ended while a checkpoint was being written, probably because RAM ran out. {kept}. "
                    "Run the same command again."
                ) from error
            raise UserError(
                f"Cannot write a checkpoint in {self._out}, with {free / 1e6:,.0f} MB of the disk free "
                f"({str(error).strip() or repr(error)}). {kept}. Free some space, and run the same command again."
            ) from error
        self.latest = folder
        self._last_save = time.monotonic()

    def _finish(self, draft: Path, folder: Path, step: int, state: dict[str, Any]) -> None:
        logs = {path.name: path.stat().st_size for path in self._out.glob("*.jsonl")}
        record = _Record(step=step, ranks=world.SIZE, logs=logs, state=state, lengths=lengths_in(draft))
        write_json(draft / _RECORD_FILE, record.model_dump())
        flush(self._out)
        draft.rename(folder)
        if self.latest:
            shutil.rmtree(self.latest)

    def _roll_back(self) -> Path | None:
        saved = sorted((self._out / RESUME).glob("step-*"), key=lambda path: int(path.name.removeprefix("step-")))
        record = self._read_whole(saved[-1]) if saved else None
        if record and record.ranks != world.SIZE:
            raise UserError(
                f"{saved[-1]} was saved by {record.ranks} ranks, and there are {world.SIZE} now. "
                f"Use {record.ranks} ranks, or delete {self._out} to start the stage again."
            )
        for spent in (*saved[:-1], self._out / RESUME / "draft"):
            shutil.rmtree(spent, ignore_errors=True)
        for log in self._out.glob("*.jsonl"):
            os.truncate(log, record.logs.get(log.name, 0) if record else 0)
        return saved[-1] if saved else None

    def _read_whole(self, folder: Path) -> _Record:
        remedy = f"Restore it from a copy, or delete {self._out} to start the stage again."
        for part in (folder, *filter(Path.is_dir, folder.rglob("*"))):
            require_whole(part, {}, remedy)
        record = _read_record(folder)
        require_whole(folder, record.lengths, remedy)
        for name, size in record.logs.items():
            if (log := self._out / name).exists() and log.stat().st_size < size:
                raise UserError(f"{log} is cut short or damaged. {remedy}")
        return record


def resume_from_last(finished: Path, out: Path) -> None:
    """Make `out` look as `finished` did at its last checkpoint, unless `out` has one of its own."""
    if any((out / RESUME).glob("step-*")):
        return
    for path in finished.iterdir():
        if path.suffix == ".jsonl":
            shutil.copy(path, out)
        elif path.is_dir() and path.name not in (LAST, RESUME):
            shutil.copytree(path, out / path.name, dirs_exist_ok=True)
    draft = shutil.copytree(finished / LAST, out / RESUME / "draft", dirs_exist_ok=True)
    draft.rename(draft.with_name(f"step-{_read_record(draft).step}"))


def train_in_steps(
    optimizer: Optimizer,
    out: Path,
    minutes: float,
    batches: Iterable[Batch],
    update: Callable[[Batch], dict[str, float]],
) -> None:
    """Log each batch's update. A resumed run passes over the batches that it has had, so they must be seeded."""
    with Checkpoints(out, minutes) as checkpoints:
        if checkpoints.latest:
            optimizer.load(checkpoints.latest)
        for step, batch in islice(enumerate(batches, 1), checkpoints.step, None):
            log_metrics(out, step=step, **update(batch))
            checkpoints.after(step, optimizer.save)


def _read_record(folder: Path) -> _Record:
    return validate(_Record, read_json(folder / _RECORD_FILE), str(folder / _RECORD_FILE))
