"""What every parser of replies shares."""


def without_thinking(reply: str) -> str:
    """What follows the last think block. One that is not closed takes the rest with it."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]
