"""Steps 6 and 14."""

from dataclasses import replace
from pathlib import Path

from spa_rl.data.stage_records import read_record
from spa_rl.manual import workspace
from spa_rl.manual.steps import command_on, require_replaceable, require_up_to_date, run_stage, stage_places
from spa_rl.models.hubs import fetch_model
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.stages.training import merge_adapter
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError


def merge() -> None:
    parser = workspace.new_parser("Merge a LoRA adapter into its base model.")
    parser.add_argument("--base_model_path", required=True)
    parser.add_argument("--adapter_path", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    flags = parser.parse_args()

    run = workspace.enter()
    base = fetch_model(flags.base_model_path)
    adapter = flags.adapter_path
    if any(source.resolve().is_relative_to(flags.output_dir.resolve()) for source in (base, adapter)):
        raise UserError(f"Writing {flags.output_dir} would destroy an input. Choose another --output_dir.")
    is_sft = adapter.resolve().is_relative_to(stage_places()["sft"].resolve())
    stage = stage_named(run.recipe, "sft_merged" if is_sft else "merged")
    if not is_sft and base.resolve() == stage_places()["sft_merged"].resolve():
        require_up_to_date("ppo", adapter if read_record(adapter) else adapter.parent)
    run.places[stage.name] = require_replaceable(flags.output_dir, "config.json")
    merging = replace(stage, work=lambda run, out: merge_adapter(run, base, adapter, adapter.name, out))
    run_stage(run, merging, command_on(run, base, adapter))
    say(f"The merged model is in {flags.output_dir}")
