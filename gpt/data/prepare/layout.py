"""Which files of a folder or an archive are the text: not pictures, a card, or the other splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath

from gpt import files
from gpt.console import say
from gpt.data.dataset_folder import RECORD_FILE
from gpt.data.prepare.documents import ReadOptions
from gpt.data.prepare.readers import READERS
from gpt.data.prepare.readers.archives import ARCHIVES
from gpt.data.prepare.readers.file import format_of
from gpt.errors import UserError, first_line, suggest

TOKEN_FORMATS = ("bin", "npy", "safetensors")
NOT_TEXT = re.compile(
    r"png|jpe?g|gif|webp|ico|heic|bmp|tiff?|pdf|docx?|xlsx?|pptx?|od[tsp]|epub|7z|rar|mp[34]|mov|wav"
    rf"|ttf|woff2?|pyc|so|db|pt|pkl|{'|'.join(TOKEN_FORMATS)}"
)
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.I
)
LOADING_SCRIPT = re.compile(rb"^class \w+\(\s*(datasets\.)?\w+BasedBuilder\s*\)", re.MULTILINE)

# The Hub's rules: a shard's name, or else one of these words in a folder's or a file's name.
SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def is_text(path: PurePath) -> bool:
    return not NOT_TEXT.fullmatch(format_of(path)) and path.name != RECORD_FILE


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def declared_files(folder: Path, options: ReadOptions) -> list[Path] | None:
    """Those of the split, where `save_to_disk` or the dataset's card says which they are."""
    if splits := files.peek_json(folder / "dataset_dict.json").get("splits"):
        folder /= _choose(options.split, splits, folder)
    if saved := files.peek_json(folder / "state.json").get("_data_files"):
        refuse_split(None if splits else options.split, folder)
        return [folder / entry["filename"] for entry in saved]
    card = files.head(folder / "README.md", 2**22).replace(b"\r\n", b"\n")
    if not card.startswith(b"---\n") or b"\nconfigs:" not in card.partition(b"\n---")[0]:
        return None

    import datasets

    try:
        listed = datasets.load_dataset_builder(str(folder.resolve()), options.subset).config
    except Exception as error:  # `datasets` has no common base for its errors
        raise UserError(
            f"The card of {folder} does not lead to its files ({first_line(error)}). Choose with "
            "--subset, or name the files themselves."
        ) from error
    by_split = {str(split): paths for split, paths in listed.data_files.items()}
    return list(map(Path, by_split[_choose(options.split, list(by_split), folder)]))


def without_scripts(folder: Path, paths: list[Path]) -> list[Path]:
    """A dataset's loading script is neither run nor trained on."""
    near = (path for path in paths if path.parent == folder and path.suffix == ".py")
    scripts = [path for path in near if LOADING_SCRIPT.search(files.head(path))]
    rest = [path for path in paths if path not in scripts]
    if scripts and all(ABOUT_THE_DATA.fullmatch(p.name) or p.suffix == ".py" for p in rest):
        raise UserError(
            f"{folder} holds a loading script, {scripts[0].name}, and no data. Download the files "
            "that the script names, or name the Hub dataset with --revision refs/convert/parquet."
        )
    return rest


def data_files(sizes: Mapping[PurePath, int], where: Path, split: str | None) -> list[PurePath]:
    """Of text files by their paths inside a folder or an archive. Of mere notes, that is all."""
    kept, has_splits = _without_others(sizes, where, split)
    if not has_splits:
        refuse_split(split, where)
    if left_out := sorted(sizes.keys() - set(kept)):
        why = "of another split, or about the data" if has_splits else "about the data"
        examples = ", ".join(map(str, left_out[:3]))
        say(f"Files of {where} left out as {why}: {len(left_out)}, such as {examples}")
    return sorted(kept)


def refuse_split(split: str | None, where: Path) -> None:
    if split not in (None, "train"):
        raise UserError(f"{where} has no splits. Drop --split, or name the files themselves.")


def _without_others(
    sizes: Mapping[PurePath, int], where: Path, split: str | None
) -> tuple[list[PurePath], bool]:
    """The flag says whether it is a dataset with splits, or holds one."""
    data = {path: size for path, size in sizes.items() if not ABOUT_THE_DATA.fullmatch(path.name)}
    splits = _splits_of(data)
    names = list(dict.fromkeys(splits.values()))
    are_records = all(format_of(path) in READERS for path in splits)
    # Beside records there may be a script or two, but a text file is never left out on a guess.
    others = [path for path in data if path not in splits]
    is_stray = all(path.suffix == ".py" or len(path.parts) == 1 for path in others) and are_records
    is_all = not others or (
        is_stray and sum(map(data.__getitem__, others)) < sum(data.values()) / 2
    )
    if splits and is_all and (split or len(names) > 1 or (are_records and len(data) < len(sizes))):
        name = _choose(split, names, where)
        return [path for path in splits if splits[path] == name], True

    is_data = data and all(format_of(path) in READERS for path in data)
    kept, has_splits, folders = [], False, defaultdict[str, dict[PurePath, int]](dict)
    for path, size in (data if is_data else sizes).items():
        if len(path.parts) == 1:
            kept.append(path)
        else:
            folders[path.parts[0]][PurePath(*path.parts[1:])] = size
    for folder, inside in folders.items():
        found, is_split = _without_others(inside, where / folder, split)
        kept += [folder / path for path in found]
        has_splits |= is_split
    return kept, has_splits


def _splits_of(paths: Iterable[PurePath]) -> dict[PurePath, str]:
    """The split of each file whose name tells one."""
    formats = (*READERS, *ARCHIVES, "txt", "raw", "tokens", "")
    names = {path: path.as_posix().lower() for path in paths if format_of(path) in formats}
    # Within a longer word, a split counts only beside its twin: wikitest.txt beside wikitrain.txt.
    twins, present = dict[str, str](), set(names.values())
    for name in (name for name in present if "train" in name):
        for word, split in SPLIT_WORDS.items():
            if split != "train" and name.replace("train", word) in present:
                twins |= {name: "train", name.replace("train", word): split}
    splits = {path: _split_of(path) or twins.get(name) for path, name in names.items()}
    return {path: split for path, split in splits.items() if split}


def _split_of(path: PurePath) -> str | None:
    if path.parent.name == "data" and (shard := SHARD.match(path.name)):
        return shard[1]
    spaced = path.with_name(CAMEL_CASE_BREAK.sub(" ", path.name))
    words = re.split(r"[-._ /0-9]+|set\b", spaced.as_posix().lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _choose(asked: str | None, splits: list[str], where: object) -> str:
    name = asked or "train"
    if found := next((n for n in (name, SPLIT_WORDS.get(name.lower())) if n in splits), None):
        return found
    raise UserError(
        f"{where} has no split {name}. For all its files, name the glob '{where}/*'. Or name a "
        f"split with --split. {suggest(name, splits)}"
    )
