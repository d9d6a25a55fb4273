"""API keys and passwords live in environment variables. A setting holds only `${NAME}`, and so does any message."""

import os
import re
from itertools import accumulate
from typing import Any

_REFERENCE = re.compile(r"(\$?)\$\{([A-Z_][A-Z0-9_]*)\}")
_PREFIX = "SPA_RL_SECRET_"
_SECRET_VARIABLE = re.compile(rf"^{_PREFIX}|(KEY|TOKEN|SECRET|PASSWORD)$")
# A shorter value, such as EMPTY, may be an ordinary word of a message.
_SHORTEST_HIDDEN = 8

_SURE_NAME = re.compile(r"((api|access|auth|secret|hf)[-_]?(key|token)|password|passwd|pwd|authorization)s?$", re.I)
# A game may have a `secret`, and a tokenizer an `eos_token`. Under these names, the value must look like a key too.
_LIKELY_NAME = re.compile(r"(key|token|secret|credential|auth)s?$|api[-_]?key[-_]\w+$", re.I)
_LIKELY_VALUE = re.compile(r"(?=.*(\d|[a-z][A-Z].*[a-z][A-Z]))(Bearer )?[\w+/=.~-]{12,}")
_SURE_VALUE = re.compile(r"(Bearer |sk-|hf_|ghp_)\S{12,}")
# `name=value`, `--name value`, a header's `Name: value`, or JSON's `"name": "value"`.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{0,60}(?:key|token|secret|pass|pwd|auth|credential)[\w-]{0,60})"""
    r"""(?P<sign>=|["']?: *["']?(?:Bearer |Basic )?| )(?P<value>[^&\s"']+)""",
    re.I,
)
_FLAG = re.compile(r"--[\w-]+")
_PASSWORD_IN_URL = re.compile(r"(://(?:[^/:@\s]*:|(?=[^/:@\s]{12,}@)))([^/@\s]+)(?=@)")

_named_in_settings: set[str] = set()


def has_reference(value: Any) -> bool:
    return bool(_REFERENCE.search(repr(value)))


def expand(value: Any) -> Any:
    """Replace each `${NAME}` by that environment variable, in lists and tables too. `$${NAME}` gives `${NAME}`."""
    if isinstance(value, dict):
        return {name: expand(member) for name, member in value.items()}
    if isinstance(value, list):
        return [expand(member) for member in value]
    return _REFERENCE.sub(_look_up, value) if isinstance(value, str) else value


def _look_up(reference: re.Match[str]) -> str:
    from spa_rl.runtime.errors import UserError  # That module prints through this one.

    is_escaped, name = reference.groups()
    if is_escaped:
        return reference[0][1:]
    if name not in os.environ:
        raise UserError(
            f"The recipe names the environment variable {name}, which is not set. Keys are never stored, "
            f"so run `export {name}=...` first. For the text itself, write ${reference[0]}."
        )
    _named_in_settings.add(name)
    return os.environ[name]


def move_to_environment(value: Any, setting: str) -> Any:
    """Put each key that was typed into this setting in an environment variable, and name the variable instead."""
    if isinstance(value, dict):
        return {name: move_to_environment(member, f"{setting}.{name}") for name, member in value.items()}
    if isinstance(value, list):
        # On a command line, a value takes its name from the last flag before it.
        flags = accumulate(value, lambda flag, word: word if _FLAG.fullmatch(str(word)) else flag, initial="")
        return [move_to_environment(member, setting + flag) for member, flag in zip(value, flags, strict=False)]
    if type(value) is int and _SURE_NAME.search(setting):
        value = str(value)
    if not isinstance(value, str) or has_reference(value):
        return value
    if _is_secret(setting, value):
        return _reference_to(value, setting)

    def move_assigned(found: re.Match[str]) -> str:
        name, sign, assigned = found.groups()
        # "The password is long" and "Password: ask" are only words.
        is_named = sign == "=" or name.startswith("--") or (sign != " " and len(assigned) >= _SHORTEST_HIDDEN)
        if is_named and _is_secret(name, assigned):
            return name + sign + _reference_to(assigned, f"{setting}.{name}")
        return found[0]

    value = _PASSWORD_IN_URL.sub(lambda found: found[1] + _reference_to(found[2], setting), value)
    return _ASSIGNMENT.sub(move_assigned, value)


def _is_secret(name: str, value: str) -> bool:
    if not value or value.startswith("--"):
        return False
    is_likely = _LIKELY_NAME.search(name) and _LIKELY_VALUE.fullmatch(value)
    return bool(_SURE_NAME.search(name) or _SURE_VALUE.fullmatch(value) or is_likely)


def _reference_to(secret: str, setting: str) -> str:
    name = _PREFIX + re.sub(r"[^A-Z0-9]+", "_", setting.upper().replace("_OPTIONS.", "."))
    # Another recipe in this process may have another key under the same setting.
    while os.environ.setdefault(name, secret) != secret:
        name += "_"
    return f"${{{name}}}"


def hide(text: str) -> str:
    """Replace the value of each secret variable by `${NAME}`, also where JSON, Python or a URL has escaped it."""
    secrets = {
        name: value.strip()
        for name, value in os.environ.items()
        if (_SECRET_VARIABLE.search(name) or name in _named_in_settings) and len(value.strip()) >= _SHORTEST_HIDDEN
    }
    # The longest comes first, since it may hold another. Of equal ones, the name that a recipe uses comes first.
    for name in sorted(secrets, key=lambda name: (-len(secrets[name]), not name.startswith(_PREFIX))):
        text = re.sub("".join(map(_spellings, secrets[name])), f"${{{name}}}", text)
    return text


def _spellings(character: str) -> str:
    in_url = "".join(f"%{byte:02x}" for byte in character.encode(errors="replace"))
    return rf"(?:\\{{0,7}}{re.escape(character)}|(?i:\\{{1,4}}u{ord(character):04x}|{in_url}))"
