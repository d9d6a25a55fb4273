import copy

import pytest
import torch
from helpers import make_worker, play

from spa_rl.config.recipe import Recipe
from spa_rl.runtime.errors import UserError
from spa_rl.trainers.rl.teacher import check_teacher, open_teacher


def test_a_teacher_on_a_server_scores_as_its_folder_does(serve, model_folder, model, renderer, tasks):
    episodes = play(make_worker(model, renderer, tasks, history_turns=1), [0, 1])
    on_server, in_folder = (
        Recipe().changed({"teacher.model": name}) for name in (f"{serve().url}/v1", str(model_folder))
    )
    ours, theirs = (open_teacher(recipe, renderer, None, None) for recipe in (on_server, in_folder))
    torch.testing.assert_close(ours(episodes), theirs(episodes), rtol=0, atol=1e-4)
    with pytest.raises(UserError, match="temperature 1"):
        ours([episodes[0].changed(temperature=0.7)])
    student = copy.deepcopy(renderer.tokenizer)
    student.add_tokens(["<new>"])
    with pytest.raises(UserError, match="a different vocabulary"):
        check_teacher(on_server, student)
