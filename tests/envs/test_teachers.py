"""The copying agents, demonstrations made by a script, and the tokens that make their pages short."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from helpers import load, summary
from transformers import AutoTokenizer, Qwen3ForCausalLM

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.config.training import PretrainConfig
from spa_rl.data.episode import Episode, Turn, read_episodes
from spa_rl.envs.webshop.agents import play_agent
from spa_rl.envs.webshop.copying import copy, named_options
from spa_rl.envs.webshop.generator import generate_shop
from spa_rl.envs.webshop.pages import Page
from spa_rl.envs.webshop.shop import Shop
from spa_rl.models.tokenizer import train_tokenizer
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import select_experts
from spa_rl.trainers.pretrain.loop import tiny_config
from spa_rl.trainers.pretrain.swapping import Swapper
from spa_rl.trainers.pretrain.word_sharing import sharing_words


def actions_of(transcript):
    return tuple(turn.grounding.action for turn in transcript.turns)


def item_page(**options):
    pieces = [piece for name, labels in options.items() for piece in [("text", name), *(("option", x) for x in labels)]]
    return Page("item", "", pieces, [text for role, text in pieces if role == "option"], {})


@pytest.mark.parametrize(
    ("instruction", "labels"),
    [
        ("boots with color: navy blue, and size: 8.5", ["navy blue", "8.5"]),
        ("boots with size: 8, and color: blue", ["8", "blue"]),
        ("navy blue laces with color: red, and size: x-large", ["red", "x-large"]),
        ("I need Red boots, size 8.", ["red", "8"]),
        ("men's bluetooth boots with size: 18", []),
        ("boots with size: 9.5", []),
    ],
)
def test_copy_chooses_the_labels_that_the_instruction_names(instruction, labels):
    page = item_page(size=["5", "8", "8.5", "9", "s", "large", "x-large"], color=["blue", "navy blue", "red"])
    assert named_options(page, instruction) == labels


def test_copy_needs_nothing_but_the_page_and_keeps_to_the_turn_limit(shop):
    session = shop.visit(0)
    screen = SimpleNamespace(page=session.page)
    for _, action in copy(screen, 8, random.Random(0)):
        session.act(action)
        screen.page = session.page
    assert session.reward == 1
    hurried = play_agent("copy", shop.visit(0), 4, random.Random(0))
    assert len(hurried.turns) == 4 and 0 < hurried.session.reward < 1


def test_copy_scores_what_the_docs_say_on_the_real_test_tasks(real_shop_folders, capsys):
    shop = str(real_shop_folders["synthetic"])
    main(["shop", "reference", "copy", shop, "shop.protocol=1k", "rollout.max_turns=15"])
    assert "copy on 500 test tasks: score 80.0, success 57.8%" in capsys.readouterr().out


@pytest.mark.parametrize("max_turns", [10, 15])
def test_browse_tries_the_results_in_order_and_always_buys_in_time(shop, max_turns):
    rng = random.Random(0)
    plays = [play_agent("browse", shop.visit(0), max_turns, rng) for _ in range(300)]
    assert all(play.session.page.done for play in plays)
    replies = Counter(actions_of(play) for play in plays)
    assert replies.most_common(1)[0][0] == actions_of(play_agent("copy", shop.visit(0), 8, rng))

    session = shop.visit(0)
    session.act(plays[0].turns[0].grounding.action)
    clicks = [f"click[{listing.asin.lower()}]" for listing in session.listings]
    opened = [[reply for reply in episode if reply in clicks] for episode in replies]
    assert all(own == clicks[: len(own)] for own in opened) and max(map(len, opened)) > 1


def test_browse_says_what_it_saw_but_leaves_as_often_either_way(tmp_path):
    generate_shop(tmp_path, 60, 0, n_adverts=6)
    shop, rng, leaves = Shop(tmp_path), random.Random(0), {True: [], False: []}
    for task in range(600):
        turns = play_agent("browse", shop.visit(task), 15, rng).turns
        worked = turns[2].grounding.valid
        assert turns[3].reply.startswith("Thought: That is chosen." if worked else "Thought: That is not offered.")
        leaves[worked].append("< Prev" in turns[3].reply)
    assert all(0.17 < sum(left) / len(left) < 0.33 for left in leaves.values())


@pytest.mark.parametrize("max_turns", [10, 15])
def test_skim_returns_to_the_first_product_after_the_third_and_never_leaves_it_again(shop, max_turns):
    rng, routes = random.Random(0), set()
    for _ in range(400):
        play = play_agent("skim", shop.visit(0), max_turns, rng)
        assert play.session.page.done
        session = shop.visit(0)
        session.act(play.turns[0].grounding.action)
        ranks = {f"click[{listing.asin.lower()}]": rank for rank, listing in enumerate(session.listings, 1)}
        opened = [(at, ranks[action]) for at, action in enumerate(actions_of(play)) if action in ranks]
        routes.add(tuple(rank for _, rank in opened))
        last_tries = [at for at, turn in enumerate(play.turns) if "last try" in turn.reply]
        assert last_tries == (list(range(opened[-1][0], len(play.turns))) if len(opened) == 4 else [])
    assert routes == ({(1,), (1, 2), (1, 2, 3), (1, 2, 3, 1)} if max_turns == 15 else {(1,), (1, 2)})


def test_adverts_mislead_copy_and_leave_the_tasks_as_they_were(shop, tmp_path):
    generate_shop(tmp_path, 60, 0, n_adverts=6)
    advertised, rng = Shop(tmp_path), random.Random(0)
    assert [advertised.goal(task) for task in range(100)] == [shop.goal(task) for task in range(100)]
    rewards = {
        name: [play_agent(name, advertised.visit(task), 8, rng).session.reward for task in range(100)]
        for name in ("copy", "oracle")
    }
    assert 20 < rewards["copy"].count(1) < 80 and rewards["oracle"].count(1) == 100


@pytest.mark.parametrize("observation", ["text", "compact", "compact_feedback"])
def test_a_teacher_demonstrates_only_training_tasks_as_the_policy_will_see_them(shop_folder, tmp_path, observation):
    settings = [f"shop.path={shop_folder}", f"shop.observation={observation}", "teacher.agent=browse"]
    run = Run(load_recipe("smoke", [*settings, "teacher.rollouts=2"]), tmp_path)
    counts, episodes = select_experts(run, tmp_path), read_episodes(tmp_path)
    assert Counter(episode.task for episode in episodes) == dict.fromkeys(run.source.splits.train, 2)
    assert counts["teacher_episodes"] == len(episodes) and "records" not in counts
    for episode in episodes[:20]:
        env = run.source.tasks.open(episode.task)
        pages = [env.reset(), *(env.step(turn.reply).observation for turn in episode.turns)]
        assert pages[:-1] == [turn.observation for turn in episode.turns]


def test_a_teacher_does_not_apply_to_other_tasks():
    recipe = load_recipe("demo", ["tasks.environment=mine.py:Game"])
    assert recipe.teacher.agent and not recipe.teacher_agent and recipe.reads_expert_file


def test_a_teacher_adds_to_a_file_that_the_recipe_names(shop_folder, tmp_path):
    settings = [f"shop.path={shop_folder}", f"sft.data={shop_folder / 'webshop_sft.json'}", "teacher.agent=oracle"]
    counts = select_experts(Run(load_recipe("smoke", settings), tmp_path), tmp_path)
    assert len(read_episodes(tmp_path)) == counts["kept"] + counts["teacher_episodes"] > counts["kept"] > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [("shop.url=http://127.0.0.1:1", "the oracle reads goals"), ("rollout.max_turns=2", "bought nothing")],
)
def test_a_teacher_that_cannot_teach_is_refused(refused, tmp_path, setting, message):
    assert message in refused("run", "smoke", "--out", tmp_path, "teacher.agent=oracle", setting)


def test_a_passage_is_one_token_and_any_other_text_still_survives(experts, tasks, shop, tmp_path):
    texts = [text for episode in experts for turn in episode.turns for text in (turn.observation, turn.reply)]
    train_tokenizer(texts, tasks.stock_phrases, 500, tasks.passage_patterns, 1000).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    asin, title, price = shop.listing(0)
    assert len(tokenizer.encode(f" [SEP] {asin} [SEP] {title} [SEP] {price}")) == 4
    assert tokenizer.encode(f" [SEP] {asin}")[1] in tokenizer.encode(f"Action: click[{asin}]")
    [value] = tokenizer.encode("red")
    for text in ("with color: red, and size: small]", "color [SEP] red [SEP] blue", "Action: click[red]"):
        assert value in tokenizer.encode(text)
    for text in (*texts[:50], " [SEP] B0UNSEEN99 [SEP] Th\u00e9 \u4f60\u597d [SEP] $1.5 to $2.0"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_tokens_with_a_word_in_common_learn_together_and_the_model_ends_plain():
    tokenizer = train_tokenizer(["take mug 1", "take mug 2", "a pan 3"], [], 300, [r" [a-z]+ \d"], 10, "short")
    model = Qwen3ForCausalLM(tiny_config(PretrainConfig(), len(tokenizer), 16))
    names = list(model.state_dict())
    [trained], [kin], [stranger] = (tokenizer.encode(text) for text in (" mug 1", " mug 2", " pan 3"))
    with sharing_words(model, tokenizer):
        before = model.lm_head.weight.detach().clone()
        model.get_input_embeddings()(torch.tensor(trained)).sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
        after = model.lm_head.weight.detach().clone()
    assert not after[kin].equal(before[kin]) and after[stranger].equal(before[stranger])
    assert model.lm_head.weight is model.get_input_embeddings().weight and model.lm_head.weight.equal(after)
    assert list(model.state_dict()) == names


def test_swapping_is_consistent_and_leaves_what_cannot_be_copied():
    def episode(word):
        # 0 is in every episode, and the reply makes up word + 100.
        turn = Turn(observation="", reply="", context_ids=[0, word, 0], reply_ids=[0, word, word + 100])
        return Episode(task=0, turns=[turn, turn.model_copy(update={"context_ids": [word + 100]})])

    episodes = [episode(word) for word in range(1, 21)]
    swapper = Swapper(episodes, 1000, 1.0, random.Random(0))
    for word, original in enumerate(episodes, 1):
        swapped = swapper.swap(original).token_ids
        new = swapped[1]
        assert new not in (0, word) and original == episode(word)
        assert swapped == [new if token == word else token for token in original.token_ids]


@pytest.mark.slow
def test_the_tiny_recipe_goes_from_the_official_files_to_a_report(data, spacy_model, tmp_path, capsys):
    spacy_model("en_core_web_sm")
    small = """teacher.rollouts=1 pretrain.copy_steps=0 pretrain.steps=4 pretrain.hidden_size=16 sft.max_episodes=4
    rollout.max_reply_tokens=4 rollout.max_turns=6 ppo.live_rounds=1 ppo.episodes_per_round=8 ppo.batch_size=8
    ppo.group_size=4 ppo.dev_tasks=2 eval.tasks=60""".split()
    main(["run", "webshop-1k-tiny", f"shop.data={data / 'webshop-1k'}", "--out", str(tmp_path), *small])
    shop, experts = Shop(tmp_path / "shop"), read_episodes(tmp_path / "experts")
    assert min(episode.task for episode in experts) == 700
    trained = {shop.goal(episode.task).asin for episode in experts}
    new = [task for task in range(60) if shop.goal(task).asin not in trained]
    assert load(tmp_path / "reference" / "new_products.json")["tasks"] == new != []
    assert summary(tmp_path, "reference")["rule"] < summary(tmp_path, "reference")["copy"]

    capsys.readouterr()
    main(["compare", str(tmp_path / "eval_baseline"), str(tmp_path / "eval"), "--markdown"])
    for table in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "Copy script" in table and f"Score, new products ({len(new)} tasks)" in table
