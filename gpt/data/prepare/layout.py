"""Choose the files to read in a folder or an archive: no pictures, metadata or other splits."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePath

from gpt import files
from gpt.console import say
from gpt.data.dataset_folder import RECORD_FILE
from gpt.data.prepare.documents import ReadOptions
from gpt.data.prepare.readers import READERS
from gpt.data.prepare.readers.file import format_of
from gpt.data.prepare.split_names import DATA_FORMATS, choose_split, splits_by_name, splits_by_stem
from gpt.errors import UserError, first_line

Sizes = Mapping[PurePath, int]
"""The size of each text file, by its path inside a folder or an archive."""

TOKEN_FORMATS = ("bin", "npy", "safetensors")
NOT_TEXT = re.compile(
    r"png|jpe?g|gif|webp|ico|heic|bmp|tiff?|pdf|docx?|xlsx?|pptx?|od[tsp]|epub|7z|rar|mp[34]|mov|wav"
    rf"|ttf|woff2?|pyc|so|db|pt|pkl|{'|'.join(TOKEN_FORMATS)}"
)
METADATA = re.compile(r"dataset_(infos?|dict)\.json")
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.\w+)?|(state|tokenizer|vocab)\.json"
    rf"|(vocab|merges)\.txt|{METADATA.pattern}",
    re.IGNORECASE,
)
LOADING_SCRIPT = re.compile(rb"^class \w+\(\s*(datasets\.)?\w+BasedBuilder\s*\)", re.MULTILINE)
STRAY_BYTES = 2**16  # scripts and notes may have this size even beside smaller splits


def is_text(path: PurePath) -> bool:
    return not NOT_TEXT.fullmatch(format_of(path)) and path.name != RECORD_FILE


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def saved_files(folder: Path, split: str | None) -> list[Path]:
    """The files of the split, if `save_to_disk` of the `datasets` library wrote the folder."""
    splits = files.peek_json(folder / "dataset_dict.json").get("splits")
    if splits:
        folder /= choose_split(split, splits, folder)
    entries = files.peek_json(folder / "state.json").get("_data_files") or []
    if entries and not splits:
        refuse_split(split, folder)
    return [folder / entry["filename"] for entry in entries]


def card_files(folder: Path, options: ReadOptions) -> list[Path]:
    """The files of the split, if the dataset's card lists them under `configs`."""
    card = files.head(folder / "README.md", 2**22).replace(b"\r\n", b"\n")
    if not card.startswith(b"---\n") or b"\nconfigs:" not in card.partition(b"\n---")[0]:
        return []

    import datasets

    try:
        config = datasets.load_dataset_builder(str(folder.resolve()), options.subset).config
    except Exception as error:  # `datasets` has no common base for its errors
        raise UserError(
            f"The card of {folder} does not lead to its files ({first_line(error)}). Choose with "
            "--subset, or name the files themselves."
        ) from error
    by_split = {str(split): paths for split, paths in config.data_files.items()}
    split = choose_split(options.split, list(by_split), folder)
    return [Path(path) for path in by_split[split]]


def without_loading_scripts(folder: Path, paths: list[Path]) -> list[Path]:
    """A dataset's loading script is neither run nor trained on."""
    python_files = (path for path in paths if path.parent == folder and path.suffix == ".py")
    scripts = [path for path in python_files if LOADING_SCRIPT.search(files.head(path))]
    rest = [path for path in paths if path not in scripts]
    if scripts and all(ABOUT_THE_DATA.fullmatch(p.name) or p.suffix == ".py" for p in rest):
        raise UserError(
            f"{folder} holds a loading script, {scripts[0].name}, and no data. Download the files "
            "that the script names, or name the Hub dataset with --revision refs/convert/parquet."
        )
    return rest


def data_files(sizes: Sizes, where: Path, split: str | None) -> list[PurePath]:
    """Choose by the files' names: one split of each dataset, and all of any other text."""
    kept, has_splits = _choose_files(sizes, where, split)
    if not has_splits:
        refuse_split(split, where)
    left_out = sorted(sizes.keys() - set(kept))
    if left_out:
        why = "not part of the split" if has_splits else "about the data"
        examples = ", ".join(map(str, left_out[:3]))
        say(f"Files of {where} left out as {why}: {len(left_out)}, such as {examples}")
    return sorted(kept)


def refuse_split(split: str | None, where: Path) -> None:
    if split not in (None, "train"):
        raise UserError(f"{where} has no splits. Drop --split, or name the files themselves.")


def _choose_files(sizes: Sizes, where: Path, split: str | None) -> tuple[list[PurePath], bool]:
    """Also returns whether this folder, or one inside it, is a dataset with splits."""
    data = {path: size for path, size in sizes.items() if not ABOUT_THE_DATA.fullmatch(path.name)}
    splits = splits_by_name(data)
    names = list(dict.fromkeys(splits.values()))
    if splits:
        is_described_table = len(data) < len(sizes) and _are_records(splits)
        wants_one_split = split or len(names) > 1 or is_described_table
        if wants_one_split and _only_strays_beside(splits, data):
            return _files_of(choose_split(split, names, where), splits), True
        doubtful = _doubtful_file(splits, data)
        if doubtful and split:
            return _files_of(choose_split(split, names, where), splits), True
        if doubtful:
            raise UserError(
                f"{where} has a train split, and also {doubtful}, which may hold text that must "
                "not be trained on. Add --split train to read only that split. To read more, name "
                f"the files, or the glob '{where}/*' for all of them."
            )

    # Among plain text, a README is just one more text. Among records it describes them.
    candidates = data if data and _are_records(data) else sizes
    kept = []
    folders = defaultdict[str, dict[PurePath, int]](dict)
    for path, size in candidates.items():
        if len(path.parts) > 1:
            folders[path.parts[0]][PurePath(*path.parts[1:])] = size
        elif not METADATA.fullmatch(path.name):
            kept.append(path)
    has_splits = False
    for folder, inside in folders.items():
        found, is_dataset = _choose_files(inside, where / folder, split)
        kept += [folder / path for path in found]
        has_splits |= is_dataset
    return kept, has_splits


def _only_strays_beside(splits: Mapping[PurePath, str], data: Sizes) -> bool:
    """Whether the files that belong to no split are small, and safe to leave out."""
    others = [path for path in data if path not in splits]
    if not others:
        return True
    names = set(splits.values())
    limit = max(sum(data[path] for path in splits), STRAY_BYTES if len(names) > 1 else 0)
    if sum(data[path] for path in others) >= limit:
        return False
    if _has_matching_names(splits):
        return True
    if _are_records(splits):
        return all(len(path.parts) == 1 or _is_support_file(path) for path in others)
    # These may be notes such as train-journey.txt and blood-test.txt, so no other text may go.
    return "train" in names and all(map(_is_support_file, others))


def _doubtful_file(splits: Mapping[PurePath, str], data: Sizes) -> PurePath | None:
    """A file beside a train split that could be more training text, or could be held out."""
    others = [path for path in data if path not in splits]
    if _has_matching_names(splits):
        return max(others, key=lambda path: data[path], default=None)
    by_stem = splits_by_stem(splits)
    names = {name for group in by_stem.values() for name in group}
    looks_split = "train" in by_stem.get("", ()) or ("train" in names and len(names) > 1)
    if looks_split and sum(data[path] for path in others) <= sum(data.values()) / 2:
        return next((path for path in others if format_of(path) in DATA_FORMATS), None)
    return None


def _has_matching_names(splits: Mapping[PurePath, str]) -> bool:
    """Whether the train split and another one are named alike, as train.txt and test.txt are."""
    return any("train" in group and len(group) > 1 for group in splits_by_stem(splits).values())


def _is_support_file(path: PurePath) -> bool:
    return path.suffix in (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".log", ".md5")


def _are_records(paths: Mapping[PurePath, object]) -> bool:
    return all(format_of(path) in READERS for path in paths)


def _files_of(split: str, splits: Mapping[PurePath, str]) -> list[PurePath]:
    return [path for path in splits if splits[path] == split]
