"""An agent's changes as a patch. The harness has a git folder of its own for this, apart from the agent's `.git`."""

import codecs
import re

from spa_rl.envs.repair.boxes import MOST_BYTES, SECONDS_TO_PREPARE, Box, Result, must

# With these attributes git stores and writes each file's own bytes, whatever `.gitattributes` says.
PLAIN_BYTES = "* -text !eol !filter !ident !working-tree-encoding !diff -export-ignore -export-subst"

_PRELUDE = r"""
export LC_ALL=C HOME=/nonexistent XDG_CONFIG_HOME=/nonexistent GIT_CONFIG_NOSYSTEM=1
own=/var/tmp/.spa-rl
files() {
    find . \( -name .git -o -name __pycache__ -o -name .pytest_cache \) -prune -o \( -type f -o -type l \) "$@" \
        -printf '%P\0' | sort -z
}
"""
# The history becomes one commit at a fixed time, so that it holds no fix and is the same in every episode.
# In an image that has a clone, what git ignores was built there, and is no part of any patch.
_START = rf"""
set -e
mkdir -p $own
files > $own/at-start
if [ -e .git ]; then
    git ls-files -z --cached --others --exclude-standard | sort -zu | comm -z -12 - $own/at-start > $own/tracked
else
    cp $own/at-start $own/tracked
fi
rm -rf .git && git init -q --template= && mkdir -p .git/info && echo '{PLAIN_BYTES}' > .git/info/attributes
git update-index --add -z --stdin < $own/tracked
GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000' \
    git -c user.name=spa-rl -c user.email=spa-rl -c gc.auto=0 commit -q --allow-empty -m start
cp -a .git $own/git
"""
# New files are found without git, which would skip ignored ones and stop at a nested repository.
_DIFF = r"""
exec 2>/dev/null
export GIT_DIR=$own/git GIT_WORK_TREE=$PWD GIT_INDEX_FILE=$own/index
cp -p $own/git/index $own/index && files -size -$limit > $own/small
{ git ls-files -z --modified; files | comm -z -13 $own/at-start -; } | sort -zu |
    comm -z -12 - $own/small > $own/changed
git ls-files -z --deleted | cat - $own/changed | git update-index --add --remove --replace -z --stdin &&
    git diff --cached --binary --no-renames --no-color --no-ext-diff HEAD
"""
_AS_BINARY = "echo '* -diff' >> $own/git/info/attributes"
# A file of this size is left out of the patch. The next size is tried if the patch is still too large.
_SIZE_LIMITS = ("8192k", "1024k", "64k")


def start_recording(box: Box) -> None:
    must(box, _PRELUDE + _START)


def make_patch(box: Box) -> bytes | None:
    """Return the changes since `start_recording`, as UTF-8. None if they are too many, or the record is gone."""
    for limit in _SIZE_LIMITS:
        result = box.run(f"{_PRELUDE}limit={limit}{_DIFF}", SECONDS_TO_PREPARE)
        if result.status == 0 and result.size <= MOST_BYTES:
            break
    else:
        return None
    if _is_utf8(result.output):
        return result.output
    # `predictions.jsonl` can hold only text, and git writes a binary patch in ASCII.
    binary = box.run(f"{_PRELUDE}{_AS_BINARY}; limit={limit}{_DIFF}", SECONDS_TO_PREPARE)
    if binary.status != 0 or binary.size > MOST_BYTES:
        return None
    pairs = zip(sections_of(result.output), sections_of(binary.output), strict=True)
    return b"".join(text if _is_utf8(text) else as_binary for text, as_binary in pairs)


def apply_patch(box: Box, patch: bytes, options: str = "") -> Result:
    """git is kept from seeing any repository, whose settings could change line endings."""
    whole = patch if patch.endswith(b"\n") else patch + b"\n"
    return box.run(f"GIT_DIR=/nonexistent git apply --whitespace=nowarn {options}", SECONDS_TO_PREPARE, whole)


def sections_of(patch: bytes) -> list[bytes]:
    """Split a patch that `make_patch` made into one part for each file."""
    return [section for section in re.split(rb"(?m)^(?=diff --git )", patch) if section]


def path_of(section: bytes) -> str:
    names = section.partition(b"\n")[0].removeprefix(b"diff --git ")
    name = names[: len(names) // 2]  # The same name stands twice.
    if name.startswith(b'"'):
        name = codecs.escape_decode(name[1:-1])[0]
    return name.decode(errors="replace").removeprefix("a/")


def paths_in(patch: str) -> set[str]:
    """Return the files that any unified diff changes."""
    return set(re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", patch, re.MULTILINE))


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
