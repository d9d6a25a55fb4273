"""The messages between a trainer and the samplers on other nodes."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import torch.distributed as dist
from pydantic import BaseModel, Field, TypeAdapter

from spa_rl.data.episode import Episode, with_images
from spa_rl.data.images import Image
from spa_rl.runtime.nodes import Mailbox

# The store's key for the id of the `SamplingOrder` that is in force. It is empty while no sampler should run.
SAMPLING_KEY = "sampling"


class SamplingOrder(BaseModel):
    """Tells the nodes to start samplers."""

    model: Path
    logs: Path
    # In RL: the folder that holds a subfolder for each version of the policy.
    versions: Path | None = None

    @property
    def stage(self) -> str:
        """Name the stage whose layout applies. Every stage but RL places its samplers as the evaluation does."""
        return "ppo" if self.versions else "eval"


class Episodes(BaseModel):
    """Episodes with their images, as JSON."""

    episodes: list[Episode]
    images: list[str]

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        images = {image for episode in episodes for image in episode.images.values()}
        return cls(episodes=list(episodes), images=[base64.b64encode(image.data).decode() for image in images])

    def unpack(self) -> list[Episode]:
        images = [Image.of(base64.b64decode(text)) for text in self.images]
        return with_images(self.episodes, {image.hash: image for image in images})


class Play(BaseModel):
    kind: Literal["play"] = "play"
    number: int
    starts: Episodes
    seed: int
    first: bool
    top_p: float
    top_k: int | None


class NewVersion(BaseModel):
    kind: Literal["version"] = "version"
    version: int


class Command(BaseModel):
    """A sampler that was counted as lost is told to `restart`, in case it is still alive."""

    kind: Literal["sleep", "wake", "restart"]


class Heartbeat(BaseModel):
    """The samplers that a node is running. Each node sends this about once a second."""

    kind: Literal["heartbeat"] = "heartbeat"
    node: int
    samplers: list[str]


class Ready(BaseModel):
    """The sampler's engine has started and passed its checks."""

    kind: Literal["ready"] = "ready"
    sampler: str
    capacity: int


class Done(BaseModel):
    """The sampler has carried out a command, or has loaded a version."""

    kind: Literal["done"] = "done"
    sampler: str
    version: int | None = None


class Played(BaseModel):
    kind: Literal["played"] = "played"
    sampler: str
    number: int
    episodes: Episodes
    environment_seconds: float


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    sampler: str
    error: str


ToSampler = Play | NewVersion | Command
ToTrainer = Heartbeat | Ready | Done | Played | Failed
_TO_SAMPLER: TypeAdapter[ToSampler] = TypeAdapter(Annotated[ToSampler, Field(discriminator="kind")])
_TO_TRAINER: TypeAdapter[ToTrainer] = TypeAdapter(Annotated[ToTrainer, Field(discriminator="kind")])


def samplers_mailbox(store: dist.Store, sampler: str) -> Mailbox[ToSampler]:
    return Mailbox(store, f"to/{sampler}", _TO_SAMPLER)


def trainers_mailbox(store: dist.Store, order_id: str) -> Mailbox[ToTrainer]:
    return Mailbox(store, f"from/{order_id}", _TO_TRAINER)
