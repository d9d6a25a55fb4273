"""PPO's clipped loss (Schulman et al., 2017), with a ratio for each token."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from spa_rl.algorithms.loss import LossInputs
from spa_rl.algorithms.objectives import Clip, clipped_policy_loss, ratio
from spa_rl.config.rl import USUAL_CLIP

if TYPE_CHECKING:
    from torch import Tensor


def token(
    inputs: LossInputs,
    clip: float | None,
    clip_high: float | None,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
) -> "tuple[Tensor, dict[str, Tensor]]":
    """Return PPO's clipped loss for each token.

    With `dual_clip`, a token with a negative advantage gives no gradient once its ratio is above that value.
    """
    ratios = ratio(inputs.logprobs - inputs.old_logprobs)
    limits = Clip(clip or USUAL_CLIP, clip_high or clip or USUAL_CLIP)
    losses, metrics = clipped_policy_loss(ratios, inputs.advantages, limits)
    if dual_clip:
        losses = losses.minimum(dual_clip * inputs.advantages.abs())
    return losses, metrics
