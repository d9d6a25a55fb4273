"""Running a study: the shared stages, each variant's tuning on dev, and then its seeds on test."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from spa_rl.pipeline.plan import plan
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.runner import run_stages
from spa_rl.runtime.console import say
from spa_rl.runtime.cores import own_cores
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.folders import locked
from spa_rl.study.design import ESTIMATOR_STAGES, SHARED_STAGES, Study
from spa_rl.study.results import dev_score, write_results

# A variant runs those of these that it does not share.
_OWN_STAGES = ("experts", "sft", "sft_merged", "explore", *ESTIMATOR_STAGES, "rewards", "ppo", "merged", "eval")


def run_study(study: Study, jobs: int, tune_only: bool) -> str:
    """Returns the table. Finished stages are never redone, so running it again resumes."""
    with locked(study.folder):
        return _run_study(study, jobs, tune_only)


def _run_study(study: Study, jobs: int, tune_only: bool) -> str:
    design = study.design
    trials = {
        name: [study.run_of(name, candidate, design.tuning_seed) for candidate in variant.candidates]
        for name, variant in design.variants.items()
    }
    every_trial = [run for runs in trials.values() for run in runs]
    # The shared recipe's own plan may lack a stage that one variant needs.
    sharing = {len(plan(run.recipe)): run.recipe for run in every_trial if "sft" in run.places}
    for recipe in sharing.values():
        run_stages(Run(recipe.changed({"seed": study.recipe.seed}), study.shared.folder), SHARED_STAGES)
    if not sharing:
        run_stages(study.shared, set(SHARED_STAGES) - {"explore"})
    teachers = {run.folder: run for run in map(study.teacher_of, design.variants) if run}
    _train(list(teachers.values()), jobs, without=["eval"])

    to_tune = {name: runs for name, runs in trials.items() if len(runs) > 1}
    _train([run for runs in to_tune.values() for run in runs], jobs, without=["merged", "eval"])
    tuning = {name: [dev_score(run) for run in runs] for name, runs in to_tune.items()}
    chosen = {name: scores.index(max(scores)) for name, scores in tuning.items()}
    if tune_only:
        return "\n".join(f"{name}: {', '.join(f'{100 * score:.1f}' for score in row)}" for name, row in tuning.items())

    finals = {
        name: [study.run_of(name, variant.candidates[chosen.get(name, 0)], seed) for seed in design.seeds]
        for name, variant in design.variants.items()
    }
    _train([run for runs in zip(*finals.values(), strict=True) for run in runs], jobs)
    notes: dict[str, dict[str, Any]] = {
        name: {"candidates": variant.candidates, "tuning_dev_scores": tuning.get(name), "chosen": chosen.get(name, 0)}
        for name, variant in design.variants.items()
    }
    return write_results(study, finals, notes)


def _train(runs: Sequence[Run], jobs: int, without: Collection[str] = ()) -> None:
    estimators = {run.path("prm"): run for run in runs if run.recipe.fits_credit and "prm" in run.places}
    _each([Run(run.recipe, path.parent, run.places) for path, run in estimators.items()], ESTIMATOR_STAGES, jobs)
    _each(runs, {*_OWN_STAGES} - {*without}, jobs)


def _each(runs: Sequence[Run], stages: Collection[str], jobs: int) -> None:
    if jobs == 1:
        for run in runs:
            _advance(run, stages)
        return
    os.environ.setdefault("OMP_NUM_THREADS", str(max(own_cores() // jobs, 1)))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        try:
            # None may wait in the pool's queue: a worker that has saved and stopped would go on to it.
            waiting = list(runs)
            running: set[Future[None]] = set()
            while waiting or running:
                while waiting and len(running) < jobs:
                    running.add(pool.submit(_advance, waiting.pop(0), stages))
                ended, running = wait(running, return_when=FIRST_COMPLETED)
                for job in ended:
                    job.result()
        except BrokenProcessPool as error:
            raise UserError(
                "A worker of the study was killed, probably because RAM ran out. "
                "Lower --jobs, and run the same command again. It continues."
            ) from error
        except BaseException:
            for child in multiprocessing.active_children():
                child.terminate()
            raise


def _end_with_parent() -> None:
    """End this worker when its parent ends, since a parent that is killed cannot stop it."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _advance(run: Run, stages: Collection[str]) -> None:
    say(str(run.folder), style="bold underline")
    shared = [stage for stage in SHARED_STAGES if stage in run.places]
    own = [stage for stage in stages if run.path(stage).parent == run.folder]
    # A copy, so that the tasks that it opens are closed after it.
    run_stages(Run(run.recipe, run.folder, run.places), own, given=shared)
