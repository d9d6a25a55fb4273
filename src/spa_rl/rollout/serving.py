"""Answering the calls of any number of clients with one engine, under the prompts of training."""

import random
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from spa_rl.chat.inbox import PendingCall, Refusal, context_too_long
from spa_rl.config.recipe import Recipe
from spa_rl.data.chat import ChatMessage, ChatRequest
from spa_rl.data.renderer import Renderer
from spa_rl.rollout.conversations import Conversations, Prompted
from spa_rl.rollout.engine import Engine, Request
from spa_rl.runtime.errors import UserError

# Below this, dividing the logits could overflow. Sampling is greedy there in any case.
_LOWEST_TEMPERATURE = 1e-4


@dataclass(eq=False)
class _Sampling:
    call: PendingCall
    prompted: Prompted


def answer_calls(calls: SimpleQueue[PendingCall | None], engine: Engine, renderer: Renderer, recipe: Recipe) -> None:
    """Go on until `calls` gives None."""
    conversations = Conversations(renderer)
    n_sampling = 0
    while True:
        while n_sampling < engine.capacity:
            try:
                call = calls.get(block=not n_sampling)
            except Empty:
                break
            if call is None:
                return
            try:
                prompted = conversations.prompt_for(_as_in_training(call.request, renderer, recipe))
                engine.submit(_engine_request(_Sampling(call, prompted), renderer, recipe))
                n_sampling += 1
            except Refusal as refusal:
                call.answer(refusal)
            except UserError as error:
                call.answer(Refusal(str(error)))
        for sampling, answer in engine.collect().items():
            assert isinstance(sampling, _Sampling)
            n_sampling -= 1
            engine.release(sampling)
            if isinstance(answer, OSError):
                sampling.call.answer(Refusal(str(answer), 500))
            else:
                sampling.call.answer(conversations.reply_to(sampling.prompted, answer)[1])


def _engine_request(sampling: _Sampling, renderer: Renderer, recipe: Recipe) -> Request:
    """Make the engine's request. A value that the client does not set is the evaluation's."""
    request = sampling.prompted.request
    prompt_ids = sampling.prompted.prompt_ids
    room = recipe.model.max_context - len(prompt_ids)
    if room <= 0:
        raise context_too_long(len(prompt_ids), recipe.model.max_context)
    temperature = recipe.eval.temperature if request.temperature is None else request.temperature
    return Request(
        key=sampling,
        prompt_ids=prompt_ids,
        max_tokens=min(recipe.rollout.max_reply_tokens, request.max_tokens or room, room),
        stop_ids=renderer.stop_ids,
        temperature=0.0 if temperature < _LOWEST_TEMPERATURE or request.top_p == 0 else temperature,
        seed=random.getrandbits(31) if request.seed is None else request.seed % 2**31,
        top_p=request.top_p or recipe.eval.top_p,
        top_k=recipe.eval.top_k,
    )


def _as_in_training(request: ChatRequest, renderer: Renderer, recipe: Recipe) -> ChatRequest:
    """Drop the client's copy of the saved rules, which the renderer adds, and apply `rollout.history_turns`."""
    n_system = next((number for number, said in enumerate(request.messages) if said.role != "system"), 0)
    system, messages = request.messages[:n_system], request.messages[n_system:]
    rules = [ChatMessage(**dict(said)) for said in renderer.prompt.preamble if said.role != "system"]
    if messages[: len(rules)] == rules:
        messages = messages[len(rules) :]
    n_kept = recipe.rollout.history_turns
    replies = [number for number, said in enumerate(messages) if said.role == "assistant"]
    if n_kept is not None and len(replies) > n_kept:
        last_dropped = replies[-n_kept - 1]
        first_kept = replies[-n_kept] if n_kept else len(messages)
        oldest = "\n".join(said.content for said in messages[last_dropped + 1 : first_kept])
        messages = [ChatMessage(role="user", content=f"{messages[0].content}\n\n{oldest}"), *messages[first_kept:]]
    return request.model_copy(update={"messages": system + messages})
