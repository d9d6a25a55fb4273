"""The maths reward. math-verify limits its time with signals, which need a main thread, so it has its own process."""

import json
import logging
import re
import subprocess
import sys
import threading
import weakref
from typing import Any

from spa_rl.envs.replies import without_thinking

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_NUMBER = r"-?\\?\$?-?(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+|\d+)(?:\.\d+)?"
# A number and then words, as in "18 dollars.". One letter may be a variable, so a word has at least two.
_WITH_UNIT = re.compile(rf"({_NUMBER})(?: +(?!pi\b)[A-Za-z]{{2,}})*\.?")


def find_answer(reply: str) -> str | None:
    """The last `\\boxed{...}`, or what follows the last `####`, whichever comes later."""
    text = without_thinking(reply)
    boxes, hashes = list(_BOX.finditer(text)), text.rfind("####")
    if boxes and boxes[-1].start() > hashes:
        depth, start = 1, boxes[-1].end()
        for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return text[start : start + brace.start()].strip() or None
        return None
    return None if hashes < 0 else text[hashes + 4 :].strip().partition("\n")[0].strip(" *") or None


class Comparer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def equal(self, answer: str, truth: str) -> bool:
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                # It ends when its input does. Ctrl-C is for us, who may want it a little longer.
                self._worker = subprocess.Popen([sys.executable, "-P", __file__], start_new_session=True, **pipes)
                weakref.finalize(self, self._worker.communicate)
            assert self._worker.stdin and self._worker.stdout
            print(json.dumps([answer, truth]), file=self._worker.stdin, flush=True)
            if not (verdict := self._worker.stdout.readline()):
                raise OSError(f"The process that compares answers ended with status {self._worker.wait()}.")
            return json.loads(verdict)


def _plain(answer: str) -> str:
    if number := _WITH_UNIT.fullmatch(answer):
        return re.sub(r"[^\d.-]", "", number[1])
    return answer.removesuffix(".").strip("$")


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    for line in sys.stdin:
        answer, truth = (parse(f"\\boxed{{{_plain(text)}}}", [LatexExtractionConfig()]) for text in json.loads(line))
        print(json.dumps(bool(verify(truth, answer))), flush=True)


if __name__ == "__main__":
    _serve()
