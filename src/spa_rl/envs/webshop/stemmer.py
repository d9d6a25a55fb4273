"""Porter's stemmer, with the departures of his reference program, which Lucene follows.

Snowball's differs from it. NLTK's is equal, and the tests hold this one to that, but importing NLTK takes seconds.
"""

import re

_STEP_2 = {
    "ational": "ate", "tional": "tion", "enci": "ence", "anci": "ance", "izer": "ize", "bli": "ble", "alli": "al",
    "entli": "ent", "eli": "e", "ousli": "ous", "ization": "ize", "ation": "ate", "ator": "ate", "alism": "al",
    "iveness": "ive", "fulness": "ful", "ousness": "ous", "aliti": "al", "iviti": "ive", "biliti": "ble", "logi": "log",
}  # fmt: skip
_STEP_3 = {"icate": "ic", "ative": "", "alize": "al", "iciti": "ic", "ical": "ic", "ful": "", "ness": ""}
_STEP_4 = dict.fromkeys("al ance ence er ic able ible ant ement ment ent ion ou ism ate iti ous ive ize".split(), "")
# Each step's endings, what they become, and the measure that the stem must pass.
_SUFFIX_STEPS = [(tuple(step), step, least) for step, least in ((_STEP_2, 0), (_STEP_3, 0), (_STEP_4, 1))]
_CONSONANT = re.compile("[^aeiouy]")
_VOWELS = str.maketrans("aeiou", "vvvvv")


def stem(word: str) -> str:
    if len(word) <= 2:
        return word
    word = _without_inflection(word)
    if word.endswith("y") and "v" in _shape(word[:-1]):
        word = word[:-1] + "i"
    for endings, replacements, least in _SUFFIX_STEPS:
        if word.endswith(endings):
            ending = max(filter(word.endswith, endings), key=len)
            root = word[: -len(ending)]
            if _measure(root) > least and (ending != "ion" or root.endswith(("s", "t"))):
                word = root + replacements[ending]
    if word.endswith("e") and _measure(root := word[:-1]) > _ends_short(root):
        word = root
    return word[:-1] if word.endswith("ll") and _measure(word) > 1 else word


def _without_inflection(word: str) -> str:
    if word.endswith(("sses", "ies")):
        word = word[:-2]
    elif word.endswith("s") and not word.endswith("ss"):
        word = word[:-1]
    if word.endswith("eed"):
        return word[:-1] if _measure(word[:-3]) else word
    root = word[:-2] if word.endswith("ed") else word[:-3] if word.endswith("ing") else ""
    if not root or "v" not in (shape := _shape(root)):
        return word
    if root.endswith(("at", "bl", "iz")):
        return root + "e"
    if root[-2:] == root[-1] * 2 and shape[-1] == "c":
        return root if root[-1] in "lsz" else root[:-1]
    return root + "e" if _measure(root) == 1 and _ends_short(root) else root


def _shape(word: str) -> str:
    """`c` for each consonant and `v` for each vowel. A `y` is a vowel after a consonant."""
    shape = _CONSONANT.sub("c", word).translate(_VOWELS)
    while (place := shape.find("y")) >= 0:
        shape = shape[:place] + ("v" if shape[:place].endswith("c") else "c") + shape[place + 1 :]
    return shape


def _measure(root: str) -> int:
    return _shape(root).count("vc")


def _ends_short(root: str) -> bool:
    return _shape(root).endswith("cvc") and root[-1] not in "wxy"
