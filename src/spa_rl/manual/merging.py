"""Steps 6 and 14."""

from pathlib import Path

from spa_rl.manual import workspace
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError


def merge() -> None:
    parser = workspace.new_parser("Merge a LoRA adapter into its base model.")
    parser.add_argument("--base_model_path", required=True)
    parser.add_argument("--adapter_path", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    flags = parser.parse_args()

    from spa_rl.models import merging
    from spa_rl.models.hubs import fetch_model
    from spa_rl.models.loading import compute_dtype
    from spa_rl.models.model_card import write_model_card
    from spa_rl.pipeline.stages.experts import load_renderer

    run = workspace.enter()
    base = fetch_model(flags.base_model_path)
    if any(source.resolve().is_relative_to(flags.output_dir.resolve()) for source in (base, flags.adapter_path)):
        raise UserError(f"Writing {flags.output_dir} would destroy an input. Choose another --output_dir.")
    renderer = load_renderer(run, base, flags.adapter_path)
    with workspace.replacing(flags.output_dir, "config.json") as out:
        merging.merge(base, flags.adapter_path, out, compute_dtype(run.recipe.model), renderer)
        write_model_card(out, run.recipe, flags.adapter_path.name)
    say(f"Wrote {flags.output_dir}")
