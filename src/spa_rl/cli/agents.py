"""Commands for a user's own agent program."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from spa_rl.config.loading import load_for_evaluation
from spa_rl.runtime.errors import UserError

if TYPE_CHECKING:
    from spa_rl.data.episode import Episode

_SHOWN = 100


def check_agent(
    recipe: str,
    /,
    *overrides: str,
    model: str | None = None,
    episodes: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1000))] = 3,
) -> None:
    """Let your agent play a few dev tasks, and show each of its calls of the model.

    Parameters
    ----------
    recipe
        A TOML file that has agent.command or agent.function.
    overrides
        Settings as key=value.
    model
        A run, a model's folder or a name on a hub. By default, the recipe's model.name.
    episodes
        How many episodes to play. They are sampled as in training.
    """
    settings = load_for_evaluation(recipe, overrides)
    if settings.source_key != "agent":
        raise UserError(f"{recipe} names no agent. Set agent.command or agent.function.")
    model = model or settings.model.name
    if model and model.startswith(("http://", "https://")):
        raise UserError("check-agent needs a model that can be trained. For an address, use `spa-rl evaluate`.")
    if not model:
        raise UserError("There is no model to answer the agent. Set model.name, or pass --model.")

    from spa_rl.pipeline.requests import sample_model

    played = sample_model(model, settings, episodes, 1, settings.ppo.temperature, settings.seed)
    print('Each episode lists its calls of the model. Calls that continue one conversation form a "row".\n')
    for episode in played:
        print(_describe(episode), end="\n\n")
    n_calls = sum(len(episode.turns) for episode in played)
    n_rows = sum(len(episode.rows) for episode in played if episode.turns)
    print(f"{len(played)} episodes made {n_calls} calls, in {n_rows} rows.")
    if all(episode.crash for episode in played):
        raise UserError("The agent crashed in every episode. See above.")
    if failed := [episode for episode in played if episode.error]:
        raise UserError(f"{len(failed)} of the episodes have no reward, and could not be trained on. See above.")
    print("Every episode has a reward, so this agent can be trained.")


def _describe(episode: "Episode") -> str:
    outcome = f"no reward: {episode.error}" if episode.error else f"reward {episode.outcome:g}, {episode.ending}"
    lines = [f"Task {episode.task}: {outcome}"]
    n_rows = 0
    for number, turn in enumerate(episode.turns):
        if not number or turn.new_row:
            n_rows += 1
            lines.append(f"  Row {n_rows}{f' began because {turn.new_row}.' if number else ''}")
        notes = [f"it extends call {turn.parent + 1}"] if isinstance(turn.parent, int) else []
        notes += ["it was cut off by a limit on tokens"] * turn.cut_off
        notes += ["the agent did not wait for it, so it is not trained"] * (not turn.trained)
        sizes = f"{len(turn.context_ids)} new input tokens, {len(turn.reply_ids)} reply tokens"
        lines.append(f"    Call {number + 1}: {'; '.join([sizes, *notes])}")
        lines += [f"      {message.role:>9}: {_one_line(message.as_text)}" for message in turn.messages]
        lines.append(f"      {'reply':>9}: {_one_line(turn.reply)}")
    if episode.crash:
        lines.append(f"  The agent crashed, so the reward is agent.crash_reward. {episode.crash}")
    return "\n".join(lines)


def _one_line(text: str) -> str:
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    return line if len(line) <= _SHOWN else f"{line[:_SHOWN]}..."


def serve(
    model: str,
    /,
    *overrides: str,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
) -> None:
    """Serve a model on OpenAI's and Anthropic's APIs, with the prompts of its training.

    Parameters
    ----------
    model
        A run, a model's folder, an adapter, a checkpoint or a name on a hub.
    overrides
        Settings as key=value, such as rollout.engine=vllm or model.max_context=16384.
    host
        The address to listen on. Any address other than loopback needs a key in SPA_RL_SERVE_KEY.
    port
        The port. 0 takes a free port.
    """
    from spa_rl.pipeline.serving import serve

    serve(model, overrides, host, port)
