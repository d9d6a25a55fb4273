"""The base class of a recipe's sections, and the types of their keys."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from spa_rl.config.parts import Part

# The limits are far above any real run. They stop a slip of the finger from taking all the memory or disk.
Size = Annotated[int, Field(gt=0, le=1_000_000)]
Count = Annotated[int, Field(ge=0, le=1_000_000)]
SmallSize = Annotated[int, Field(gt=0, le=4096)]
LargeSize = Annotated[int, Field(gt=0, le=500_000_000)]
Seed = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^/]")]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


Options = dict[str, Any]


def matching(pattern: str, meaning: str) -> AfterValidator:
    """Require a text to match a pattern. The error says what the pattern means, and does not show it."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r:.80} must be {meaning}")
        return text

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def part(self, kind: str) -> Part:
        """The replaceable part that this section's key of that name chooses."""
        return Part(kind, getattr(self, kind), getattr(self, f"{kind}_options"), dict(self))


def _nearest_multiples(whole: int, part: int) -> str:
    below = whole - whole % part
    return " or ".join(str(value) for value in (below, below + part) if value)


def require_multiple(section: Section, whole_key: str, part_key: str) -> None:
    whole = getattr(section, whole_key)
    part = getattr(section, part_key)
    if whole % part:
        divisor = max(value for value in range(1, part) if whole % value == 0)
        raise ValueError(
            f"{whole_key} ({whole}) must be a multiple of {part_key} ({part}). "
            f"Set {whole_key} to {_nearest_multiples(whole, part)}, or {part_key} to {divisor}"
        )
