"""The shop as a recipe's source of tasks."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean

from spa_rl.data.episode import Episode, Turn
from spa_rl.data.experts import DEMONSTRATIONS_FILE
from spa_rl.data.tool_calls import Schema
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits, read_ids
from spa_rl.envs.webshop import dialogue, with_tools
from spa_rl.envs.webshop.agents import play_agent
from spa_rl.envs.webshop.generator import generate_shop
from spa_rl.envs.webshop.importing import check_official_files, import_shop
from spa_rl.envs.webshop.lucene import check_lucene_index
from spa_rl.envs.webshop.pages import Style
from spa_rl.envs.webshop.protocols import cut_splits, departure_from_protocol
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.storefront import Storefront, open_storefront
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.envs.webshop.truth import true_progress
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest, write_json
from spa_rl.runtime.log import Metrics


class WebShop(TaskSource):
    title = "WebShop"
    settings = ("shop.test_tasks", "shop.dev_tasks", "shop.thoughts")

    @property
    def folder(self) -> Path:
        return self.recipe.shop.path or self.stage_folder("shop")

    @cached_property
    def shop(self) -> Storefront:
        return open_storefront(self.recipe.shop.url or self.folder, self.recipe.shop.lucene_index)

    @property
    def style(self) -> Style:
        settings = self.recipe.shop
        return Style(settings.observation, settings.list_actions, settings.results, settings.title_words)

    @cached_property
    def tasks(self) -> WebShopTasks:
        return WebShopTasks(self.shop, self.style, self.recipe.prompt.tools, self.recipe.shop.thoughts)

    @property
    def tools(self) -> Sequence[Schema]:
        return with_tools.TOOLS if self.recipe.prompt.tools else []

    @cached_property
    def splits(self) -> Splits:
        splits = cut_splits(self.recipe.shop, self.tasks, self.shop)
        if departure := departure_from_protocol(self.recipe, self.shop):
            warn(f"{departure} So its results name the protocol `custom`.")
        return splits

    @property
    def identity(self) -> dict[str, str]:
        return self.tasks.identity | {"protocol": self.recipe.shop.protocol_name}

    @property
    def result_labels(self) -> dict[str, str]:
        name = self.recipe.shop.protocol_name
        is_followed = not departure_from_protocol(self.recipe, self.shop)
        return self.identity | {"protocol": name if is_followed else "custom", "splits": name}

    @property
    def rules(self) -> str:
        if self.recipe.prompt.tools:
            return with_tools.RULES
        # Not `self.tasks.rules`, because some of the manual's steps have no shop to open.
        return dialogue.rules(self.recipe.shop.observation, self.recipe.shop.thoughts)

    def check(self) -> str:
        settings = self.recipe.shop
        if settings.lucene_index:
            check_lucene_index(settings.lucene_index)
        if self.is_built:
            place = settings.url or self.folder
            found = [f"{open_storefront(place).about.n_products} products in {place}"]
        elif settings.data:
            found = [str(check_official_files(settings.data, settings.goals, settings.tagger))]
        else:
            found = ["a shop that the run generates"]
        found += [f"{len(read_ids(path))} ids in {path}" for path in (settings.test_ids, settings.train_ids) if path]
        if self.recipe.reads_expert_file and (self.recipe.sft.data or settings.brought or settings.data):
            found.append(str(self.expert_file))
        return ", ".join(found)

    def input_digests(self) -> dict[str, str | None]:
        lists = {"test_ids": self.recipe.shop.test_ids, "train_ids": self.recipe.shop.train_ids}
        return {name: digest(path) if path else None for name, path in lists.items()}

    @property
    def build_stage(self) -> tuple[str, tuple[str, ...]] | None:
        keys = ("shop.data", "shop.goals", "shop.tagger", "shop.products", "shop.adverts", "shop.seed")
        return None if self.recipe.shop.brought else ("shop", keys)

    @property
    def builds_in_seconds(self) -> bool:
        return not self.recipe.shop.data

    def build(self, out: Path) -> Metrics:
        settings = self.recipe.shop
        if settings.data:
            return import_shop(settings.data, out, settings.goals, settings.tagger, settings.seed).metrics
        return generate_shop(out, settings.products, settings.seed, settings.adverts)

    @property
    def own_expert_file(self) -> Path:
        return self.folder / DEMONSTRATIONS_FILE

    def demonstrate(self) -> tuple[list[Episode], Metrics]:
        """Let a script demonstrate the tasks. An episode with no purchase is nothing to imitate, and is counted."""
        agent = self.recipe.teacher.agent
        assert agent
        rng = self.recipe.rng("teacher")
        rollouts = list(product(self.splits.train, range(self.recipe.teacher.rollouts)))
        episodes = []
        rewards = []
        for task, rollout in track(rollouts, f"{agent} demonstrates"):
            with closing(self.shop.visit(task)) as visit:
                transcript = play_agent(agent, visit, self.recipe.rollout.max_turns, rng)
            rewards.append(visit.reward)
            if visit.page.done:
                turns = [Turn(observation=turn.observation, reply=turn.reply) for turn in transcript.turns]
                try:
                    episodes.append(Episode(task=task, rollout=rollout, turns=self.tasks.restyled(turns)))
                except ValueError as error:
                    raise UserError(f"The teacher, {agent}, played task {task}, but {error}.") from error
        if not episodes:
            raise UserError(f"The teacher, {agent}, bought nothing on any training task. Raise rollout.max_turns.")
        counts = {"teacher_episodes": len(episodes), "teacher_never_bought": len(rollouts) - len(episodes)}
        return episodes, {**counts, "teacher_score": fmean(rewards)}

    @property
    def references(self) -> Sequence[str]:
        """The oracle reads goals, which a server does not give out."""
        return () if self.recipe.shop.url else ("rule", "copy", "oracle")

    def play_reference(self, name: str, tasks: Sequence[int], out: Path | None) -> list[Episode]:
        """`out` gets the episodes that ended in a purchase, as expert data."""
        assert isinstance(self.shop, Shop)
        rng = self.recipe.rng(name)
        episodes = []
        records = []
        for task in track(tasks, name):
            started = time.monotonic()
            session = self.shop.visit(task)
            transcript = play_agent(name, session, self.recipe.rollout.max_turns, rng)
            episodes.append(
                Episode(
                    task=task,
                    cluster=self.cluster_of(task),
                    turns=transcript.turns,
                    ending="finished" if session.page.done else "max_turns",
                    outcome=session.reward,
                    shortfalls=session.score.shortfalls if session.score else [],
                    seconds=time.monotonic() - started,
                )
            )
            if session.page.done:
                records.append(transcript.as_record(name))
        if out:
            write_json(out / DEMONSTRATIONS_FILE, records)
        return episodes

    def cluster_of(self, task: int) -> str | None:
        """Goals for one product are alike. A served shop does not tell which product a goal is for."""
        return self.shop.goal(task).asin if isinstance(self.shop, Shop) else None

    def unseen_tasks(self, tasks: Sequence[int]) -> tuple[list[int], Metrics]:
        """Goals are split, not products. Only a product that no training goal asks for tests more than memory."""
        assert isinstance(self.shop, Shop)
        trained = {self.shop.goal(task).asin for task in self.splits.train}
        wanted = {task: self.shop.goal(task).asin for task in tasks}
        new = {task: asin for task, asin in wanted.items() if asin not in trained}
        return list(new), {"test_products": len(set(wanted.values())), "new_products": len(set(new.values()))}

    def true_progress(self, episodes: Sequence[Episode]) -> list[list[float]] | None:
        return None if self.shop.remote else [true_progress(self.shop, episode, self.style) for episode in episodes]
