"""Finding the words of a task's first observation that go with failing the task."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from scipy.stats import hypergeom

from spa_rl.data.episode import Episode, by_task
from spa_rl.data.images import with_bare_marks

_MOST_FINDINGS = 3
# The chance of a finding where failure has nothing to do with any word.
_FALSE_ALARMS = 0.001
# A word's odds in the failures must be this many times its odds in the successes, and its share this much more.
_TIMES = 4
_GAP = 0.2


@dataclass(frozen=True)
class Finding:
    # More than one only if they occur in exactly the same tasks.
    words: list[str]
    failing_tasks: list[Hashable]
    # These three count only the tasks that no earlier finding's words occur in.
    n_failing: int
    n_solved_with: int
    n_solved: int


def find_common(episodes: Sequence[Episode]) -> list[Finding]:
    """Find the words that go with failing.

    The unit is the task, since its rollouts are not independent. It fails if most of them do.
    """
    failing: dict[Hashable, set[str]] = {}
    solved: dict[Hashable, set[str]] = {}
    for task, group in by_task(one for one in episodes if one.trainable).items():
        fails = 2 * sum(one.succeeded for one in group) < len(group)
        opening = with_bare_marks(group[0].turns[0].observation)
        (failing if fails else solved)[task] = set(re.findall(r"\w+", opening.casefold()))
    findings: list[Finding] = []
    while failing and solved and len(findings) < _MOST_FINDINGS and (finding := _strongest(failing, solved)):
        findings.append(finding)
        # Otherwise the next finding would be a word that merely comes with this one.
        failing = {task: words for task, words in failing.items() if finding.words[0] not in words}
        solved = {task: words for task, words in solved.items() if finding.words[0] not in words}
    return findings


def _strongest(failing: Mapping[Hashable, set[str]], solved: Mapping[Hashable, set[str]]) -> Finding | None:
    in_failing = Counter(word for words in failing.values() for word in words)
    in_solved = Counter(word for words in solved.values() for word in words)
    # Every word had its chance to stand out by luck (Bonferroni).
    limit = _FALSE_ALARMS / max(len(in_failing.keys() | in_solved.keys()), 1)
    n_tasks = len(failing) + len(solved)
    chances = {}
    for word, count in in_failing.items():
        usual = in_solved[word] / len(solved)
        share = count / len(failing)
        if share >= usual + _GAP and share * (1 - usual) >= _TIMES * usual * (1 - share):
            # Fisher's exact test, one-sided. As a logarithm, since strong findings would all round to 0.
            chances[word] = hypergeom.logsf(count - 1, n_tasks, len(failing), count + in_solved[word])
    if not chances or min(chances.values()) > math.log(limit):
        return None
    best = min(sorted(chances), key=chances.__getitem__)
    alike = defaultdict(list)
    for word in sorted(word for word in chances if chances[word] == chances[best]):
        alike[tuple(word in words for words in (*failing.values(), *solved.values()))].append(word)
    tasks = [task for task, words in failing.items() if best in words]
    return Finding(next(iter(alike.values())), tasks, len(failing), in_solved[best], len(solved))
