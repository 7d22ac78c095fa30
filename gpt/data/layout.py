"""Which files of a folder or an archive are the text: not pictures, a card, or the other splits."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from gpt import files
from gpt.console import say
from gpt.data.documents import ReadOptions
from gpt.data.readers import READERS
from gpt.data.readers.archives import ARCHIVES
from gpt.data.readers.file import format_of
from gpt.errors import UserError, first_line, suggest

TOKEN_FORMATS = ("bin", "npy", "safetensors")
NOT_TEXT = re.compile(
    r"png|jpe?g|gif|webp|ico|heic|bmp|tiff?|pdf|docx?|xlsx?|pptx?|od[tsp]|epub|7z|rar|mp[34]|mov|wav"
    rf"|ttf|woff2?|pyc|so|db|pt|pkl|{'|'.join(TOKEN_FORMATS)}"
)
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|citation|changelog|dataset_infos?)(\.\w+)?", re.I)
LOADING_SCRIPT = re.compile(rb"^class \w+\(\s*(datasets\.)?\w+BasedBuilder\s*\)", re.MULTILINE)

# The Hub's rules: a shard's name, or else one of these words in a folder's or a file's name.
SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def is_text(path: PurePath) -> bool:
    return not NOT_TEXT.fullmatch(format_of(path))


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def declared_files(folder: Path, options: ReadOptions) -> list[Path] | None:
    """Those of the split, where `save_to_disk` or the dataset's card says which they are."""
    if splits := files.peek_json(folder / "dataset_dict.json").get("splits"):
        folder /= _choose(options.split, splits, folder)
    if saved := files.peek_json(folder / "state.json").get("_data_files"):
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


def data_files(sizes: Mapping[PurePath, int], where: object, split: str | None) -> list[PurePath]:
    """Of text files by their paths inside a folder or an archive. Of mere notes, that is all."""
    data = {path: size for path, size in sizes.items() if not ABOUT_THE_DATA.fullmatch(path.name)}
    splits = {path: name for path in data if (name := _split_of(path))}
    names = list(dict.fromkeys(splits.values()))
    has_records = any(format_of(path) in READERS for path in splits)
    is_split = 2 * sum(data[path] for path in splits) > sum(data.values()) and (
        split or len(names) > 1 or (has_records and len(data) < len(sizes))
    )
    if is_split:
        name = _choose(split, names, where)
        kept, why = [path for path in splits if splits[path] == name], f"not in the split {name}"
    elif split not in (None, "train"):
        raise UserError(f"{where} has no splits. Drop --split, or name the files themselves.")
    elif data and all(format_of(path) in READERS for path in data):
        kept, why = list(data), "not data"
    else:
        return list(sizes)
    if left_out := sorted(sizes.keys() - set(kept)):
        say(f"Files of {where} left out as {why}: {len(left_out)}, such as {left_out[0]}")
    return kept


def _split_of(path: PurePath) -> str | None:
    if format_of(path) not in (*READERS, *ARCHIVES, "txt", "raw", "tokens", ""):
        return None
    if path.parent.name == "data" and (shard := SHARD.match(path.name)):
        return shard[1]
    words = re.split(r"[-._ /0-9]+", path.as_posix().lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _choose(asked: str | None, splits: list[str], where: object) -> str:
    name = asked or "train"
    if found := next((n for n in (name, SPLIT_WORDS.get(name.lower())) if n in splits), None):
        return found
    raise UserError(f"{where} has no split {name}. Name one with --split. {suggest(name, splits)}")
