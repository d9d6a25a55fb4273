"""Write sums/train.jsonl and sums/test.jsonl, the tasks of recipe.toml."""

import json
import random
from pathlib import Path

rng = random.Random(0)
Path("sums").mkdir(exist_ok=True)
for split, count in (("train", 2000), ("test", 200)):
    with Path(f"sums/{split}.jsonl").open("w") as file:
        for _ in range(count):
            numbers = [rng.randrange(10**5, 10**7) for _ in range(rng.randint(2, 4))]
            row = {"question": f"What is {' plus '.join(map(str, numbers))}?", "answer": sum(numbers)}
            print(json.dumps(row), file=file)
