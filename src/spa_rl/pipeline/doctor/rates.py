"""How fast a machine is, as assumed from its card's name or as measured. Rates are of one device, in a second."""

from pydantic import BaseModel

from spa_rl.runtime.gpu_specs import Peak

# Assumptions, which docs/hours.md lists.
_SHARE_OF_OPERATIONS = 0.5
_SHARE_OF_BANDWIDTH = 0.7


class Update(BaseModel):
    """A measured update, of a whole batch of episodes that have `tokens` on average."""

    seconds: float
    tokens: float


class Rates(BaseModel):
    # In a model's passes.
    operations: float
    # Bytes: from the device's memory, to another device over PCIe, and to or from RAM.
    bandwidth: float
    link: float = 10e9
    host: float = 15e9
    # Seconds in which a process imports its libraries.
    start: float = 20
    # By trainer.
    updates: dict[str, Update] = {}


def assumed_rates(peak: Peak) -> Rates:
    return Rates(operations=_SHARE_OF_OPERATIONS * peak.operations, bandwidth=_SHARE_OF_BANDWIDTH * peak.bandwidth)
