"""An environment whose observations are pictures: put each of three balls in a bin. Only the reward tells which.

python examples/pictures/sorting.py            # RL finds that a ball's colour decides it
python examples/pictures/sorting.py --blank    # the control, in which no ball is drawn
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import spa_rl

BINS = {"red": "left", "green": "middle", "blue": "right"}
HUES = {"red": 0, "green": 120, "blue": 240}
QUESTION = "Which bin?"
BALLS = 3


class Sorting:
    n_tasks = 20_000

    def __init__(self, task: int, blank: bool = False):
        self.rng = random.Random(task)
        self.blank = blank
        self.balls_left = BALLS

    def reset(self):
        return [self.next_ball(), QUESTION]

    def step(self, reply: str):
        is_right = reply.strip() == BINS[self.colour]
        self.balls_left -= 1
        return [self.next_ball(), QUESTION], is_right / BALLS, self.balls_left == 0, reply.strip() in BINS.values()

    def next_ball(self) -> Image.Image:
        self.colour = self.rng.choice(list(BINS))
        hue = (HUES[self.colour] + self.rng.randint(-25, 25)) % 360
        centre = self.rng.randint(8, 24), self.rng.randint(8, 24)
        radius = self.rng.randint(7, 12)
        picture = Image.new("RGB", (32, 32), "white")
        if not self.blank:
            ImageDraw.Draw(picture).circle(centre, radius, f"hsl({hue},90%,40%)")
        return picture


def write_dialogues(folder: Path, blank: bool) -> Path:
    """A tiny model must first learn to see and to talk. It imitates a player who names colours, and guesses bins."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    records = []
    for game in range(600):
        env = Sorting(Sorting.n_tasks + game, blank)
        names = [f"{game}-{ball}.png" for ball in range(BALLS)]
        messages = []
        for name in names:
            env.next_ball().save(folder / name)
            question, reply = rng.choice([("Which colour?", env.colour), (QUESTION, rng.choice(list(BINS.values())))])
            messages += [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": reply}]
        records.append({"messages": messages, "images": names})
    (folder / "dialogues.json").write_text(json.dumps(records))
    return folder / "dialogues.json"


if __name__ == "__main__":
    blank = "--blank" in sys.argv
    name = "sorting-blank" if blank else "sorting"
    settings = {"tasks.environment": f"{__file__}:Sorting", "tasks.environment_options.blank": blank}
    # Each task draws three balls of its own. The control's tasks all look alike, which a run would refuse.
    settings["tasks.check_overlap"] = False
    settings["sft.data"] = str(write_dialogues(Path("runs", f"{name}-dialogues"), blank))
    result = spa_rl.train(spa_rl.load_recipe(Path(__file__).with_name("recipe.toml"), settings), Path("runs", name))
    print(result["changes"]["avg_reward"])
