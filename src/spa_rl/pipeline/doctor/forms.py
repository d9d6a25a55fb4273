"""Choosing the form of the fast recipe that suits this machine's GPUs."""

from spa_rl.config.loading import load_recipe, recipe_names
from spa_rl.pipeline.doctor.needs import planned_stages, planner_for
from spa_rl.runtime.gpu_specs import Gpu

# A card shows less than the size that it is sold as.
_LEAST_SHARE = 0.9


def propose_form(gpus: list[Gpu]) -> str | None:
    """Return the arguments for the largest model that fits, in the form for the nearest number of GPUs."""
    fitting = []
    for name in (name for name in recipe_names() if "-fast" in name):
        form = load_recipe(name)
        recipe = form.changed({"hardware.devices": len(gpus)})
        planner = planner_for(recipe)
        assert planner and planner.card and form.hardware.gpu_gib
        meant_for = form.hardware.gpu_gib * 2**30
        if planner.card < _LEAST_SHARE * meant_for:
            continue
        if all(planner.fits(planner.need(recipe, stage)) for stage in planned_stages(recipe)):
            distance = abs(form.hardware.devices - len(gpus))
            words = name + f" hardware.devices={len(gpus)}" * bool(distance)
            fitting.append((-planner.shape(recipe).weights(), distance, -meant_for, words))
    return min(fitting)[-1] if fitting else None
