"""Tell from a file's name which split of a dataset it belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from gpt.data.prepare.readers import READERS
from gpt.data.prepare.readers.archives import ARCHIVES
from gpt.data.prepare.readers.file import format_of
from gpt.errors import UserError, suggest

DATA_FORMATS = (*READERS, *ARCHIVES, "txt", "raw", "tokens", "")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["heldout", "holdout"], "heldout"),
}
SPLIT_WORD = re.compile("|".join(sorted(SPLIT_WORDS, key=len, reverse=True)))
HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def splits_by_name(paths: Iterable[PurePath]) -> dict[PurePath, str]:
    """The split of each file whose path names one."""
    names = {path: path.as_posix().lower() for path in paths if format_of(path) in DATA_FORMATS}
    # Inside a longer word, a split counts only in a pair such as wikitrain.txt and wikitest.txt.
    present = set(names.values())
    paired = {}
    for name in present:
        for word, split in SPLIT_WORDS.items():
            if "train" in name and split != "train" and name.replace("train", word) in present:
                paired[name] = "train"
                paired[name.replace("train", word)] = split
    splits = {path: _split_of(path) or paired.get(name) for path, name in names.items()}
    return {path: split for path, split in splits.items() if split}


def splits_by_stem(splits: Mapping[PurePath, str]) -> dict[str, set[str]]:
    """Group the top-level files and folders by what their names say besides the split.

    wiki_train_01.txt and wiki_test.txt give {"wiki": {"train", "test"}}.
    """
    groups = defaultdict(set)
    for path, split in splits.items():
        name = _normalized(path.parts[0])
        if SPLIT_WORD.search(name):
            rest = SPLIT_WORD.sub("", PurePath(name).stem)
            groups[re.sub(r"-of-|[\W\d_]", "", rest)].add(split)
    return groups


def choose_split(asked: str | None, splits: list[str], where: object) -> str:
    name = asked or "train"
    for candidate in (name, SPLIT_WORDS.get(_normalized(name))):
        if candidate in splits:
            return candidate
    raise UserError(
        f"{where} has no split {name}. For all its files, name the glob '{where}/*'. Or name a "
        f"split with --split. {suggest(name, splits)}"
    )


def _split_of(path: PurePath) -> str | None:
    """As on the Hub: the name of a shard, or else the last split word in the path."""
    shard = HUB_SHARD.match(path.name)
    if shard and path.parent.name == "data":
        return shard[1]
    spaced = path.with_name(CAMEL_CASE_BREAK.sub(" ", path.name))
    words = re.split(r"[-._ /0-9]+|set\b", _normalized(spaced.as_posix()))
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _normalized(name: str) -> str:
    """In lower case, and with "held-out" as one word."""
    return re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", name.lower())
