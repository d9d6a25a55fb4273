"""Episodes with some words swapped for random ones, so that only copying can predict the replies.

Without this, a tiny model learns common instructions and product ids by heart, and garbles the rare ones.
"""

import random
from collections import Counter
from collections.abc import Sequence

from spa_rl.data.episode import Episode

# A token in more than this share of the episodes is grammar or markup, and stays.
_COMMON = 0.3


class Swapper:
    def __init__(self, episodes: Sequence[Episode], vocabulary: int, share: float, rng: random.Random) -> None:
        counts = Counter(token for episode in episodes for token in set(episode.token_ids))
        self._common = {token for token, count in counts.items() if count > _COMMON * len(episodes)}
        self._others = [token for token in range(vocabulary) if token not in self._common]
        self._share = share
        self._rng = rng

    def swap(self, episode: Episode) -> Episode:
        """Swap some of an episode's tokens.

        A token is swapped throughout the episode, and only if a page shows it before any reply says it.
        """
        shown: set[int] = set()
        invented: set[int] = set()
        for turn in episode.turns:
            shown.update(turn.context_ids)
            invented.update(set(turn.reply_ids) - shown)
        chosen = [token for token in sorted(shown - invented - self._common) if self._rng.random() < self._share]
        swaps = dict(zip(chosen, self._rng.sample(self._others, len(chosen)), strict=True))
        turns = [
            turn.changed(
                context_ids=[swaps.get(token, token) for token in turn.context_ids],
                reply_ids=[swaps.get(token, token) for token in turn.reply_ids],
            )
            for turn in episode.turns
        ]
        return episode.changed(turns=turns)
