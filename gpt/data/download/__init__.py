"""Download a dataset from the Hub, resuming wherever an earlier launch was interrupted.

huggingface_hub's own download starts from zero in each process, so we use only its HTTP session.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from gpt import files
from gpt.console import progress, say, size
from gpt.data.checksums import publish_with_checksum
from gpt.data.dataset_folder import RECORD_FILE, TRAIN_FILE, VALIDATION_FILE
from gpt.data.download.hub_file import HubFile
from gpt.data.download.partial_file import PartialFile
from gpt.data.download.retries import Retries
from gpt.data.download.transfer import TIMEOUT_SECONDS, Transfer
from gpt.data.token_file import CONVERT_HINT
from gpt.errors import UserError

PARTIAL_FOLDER = f"{files.SCRATCH}downloading"
# Says where a folder's tokens came from, as a local folder's name can look like a Hub id.
ORIGIN_FILE = ".gptlab-origin.json"
POLL_SECONDS = 0.1


def download(repo: str, folder: Path) -> None:
    """Fill `folder` from one revision of `repo`. The caller keeps other processes out."""
    offered, is_public = Retries(repo).call(lambda: _list_files(repo))
    wanted = [file for file in offered if not _is_in_place(file, repo, folder)]
    with files.writing(folder):
        _remove_client_partials(folder)
        partials = _open_partials(wanted, folder / PARTIAL_FOLDER)

    missing = sum(partial.missing for partial in partials.values())
    held = sum(file.size for file in wanted) - missing
    free = files.free_space(folder)
    if missing > free:
        raise UserError(
            f"Downloading {repo} needs another {size(missing)} in {folder}, and its disk has "
            f"{size(free)} free. Make room, or give a DATASETS folder on a larger disk."
        )
    say(f"Downloading {size(missing)} of {repo} to {folder}")
    if held:
        say(f"Carrying on from the {size(held)} of an earlier launch")
    for file, partial in partials.items():
        with files.writing(folder / file.name):
            _complete(file, partial, repo)
    # The files move into place together, so that an interruption leaves no half of a pair.
    with files.writing(folder):
        for file, partial in partials.items():
            publish_with_checksum(partial.path, folder / file.name)
    if is_public:
        sizes = {name: (folder / name).stat().st_size for name in (TRAIN_FILE, VALIDATION_FILE)}
        files.write_whole(folder / ORIGIN_FILE, json.dumps({"public_repo": repo, **sizes}))


def public_origin(folder: Path) -> str | None:
    """The public Hub dataset that a folder's token files were downloaded from."""
    origin = files.peek_json(folder / ORIGIN_FILE)
    names = (TRAIN_FILE, VALIDATION_FILE)
    is_unchanged = all(origin.get(name) == (folder / name).stat().st_size for name in names)
    return origin.get("public_repo") if is_unchanged else None


def remove_partials(folder: Path) -> None:
    """Tidy the folder of a whole dataset, which may be read-only."""
    shutil.rmtree(folder / PARTIAL_FOLDER, ignore_errors=True)
    _remove_client_partials(folder)


def _remove_client_partials(folder: Path) -> None:
    """huggingface_hub leaves a partial file for each killed attempt, and never reads it again."""
    for partial in folder.glob(".cache/huggingface/download/*.incomplete"):
        with suppress(OSError):
            partial.unlink()


def _list_files(repo: str) -> tuple[list[HubFile], bool]:
    """The files to download, and whether the dataset is public."""
    from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url

    info = HfApi().dataset_info(repo, files_metadata=True, timeout=TIMEOUT_SECONDS)
    entries = {entry.rfilename: entry for entry in info.siblings or []}
    if not {TRAIN_FILE, VALIDATION_FILE} <= entries.keys():
        raise UserError(
            f"The Hub dataset {repo} lacks {TRAIN_FILE} or {VALIDATION_FILE}. If it holds "
            f"text, tokenise it with `gptlab prepare {repo} --out DIR`. {CONVERT_HINT}"
        )
    offered = []
    # The record comes first, because a folder with both token files counts as complete.
    for name in (RECORD_FILE, VALIDATION_FILE, TRAIN_FILE):
        if name not in entries:
            continue
        entry = entries[name]
        url = hf_hub_url(repo, name, repo_type="dataset", revision=info.sha)
        # A mirror may list only names.
        length = entry.size or get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size or 0
        if length > constants.MAX_HTTP_DOWNLOAD_SIZE:
            raise UserError(
                f"{name} of {repo} has {size(length)}, more than the Hub serves over plain HTTP. "
                f"Fetch it with `hf download {repo} --repo-type dataset --local-dir "
                f"DATASETS/{repo}`, then run the same command again."
            )
        sha256 = entry.lfs.sha256 if entry.lfs else None
        offered.append(HubFile(name, url, length, sha256, entry.blob_id))
    return offered, not info.private


def _is_in_place(file: HubFile, repo: str, folder: Path) -> bool:
    """A token file that differs from the Hub's may be the user's own, so it is not replaced."""
    path = folder / file.name
    if file.name == RECORD_FILE or not path.exists():
        return False
    is_candidate = file.checksum and path.stat().st_size == file.size
    if not is_candidate or not file.verify(path):
        raise UserError(
            f"{path} cannot be matched to the present revision of {repo}, from which the other "
            "token file would come. Delete it or move it away, then run the same command again."
        )
    return True


def _open_partials(wanted: list[HubFile], folder: Path) -> dict[HubFile, PartialFile]:
    """Open the partial downloads of these files, and remove those of any other files."""
    folder.mkdir(parents=True, exist_ok=True)
    # A power cut can lose bytes that a journal has counted, and only a checksum would show it.
    partials = {
        file: PartialFile(folder / file.partial_name, file.size, in_order=not file.checksum)
        for file in wanted
    }
    current = {path for partial in partials.values() for path in (partial.path, partial.journal)}
    for stale in set(folder.iterdir()) - current:
        files.remove(stale)
    return partials


def _complete(file: HubFile, partial: PartialFile, repo: str) -> None:
    """Fetch the rest of a file. A damaged one gets one more try, from its start."""
    if _fetch_and_verify(file, partial, repo):
        return
    say(f"{file.name} does not have the Hub's size and checksum. Downloading it again")
    partial.clear()
    if _fetch_and_verify(file, partial, repo):
        return
    partial.clear()
    raise UserError(
        f"{file.name} of {repo} arrived twice without the size and checksum that the Hub "
        "gives. Check the disk and any proxy or HF_ENDPOINT, then run the same command again."
    )


def _fetch_and_verify(file: HubFile, partial: PartialFile, repo: str) -> bool:
    """This thread hashes the file close behind the streams, while its bytes are still in memory."""
    is_small = file.name == RECORD_FILE
    with (
        Transfer(file.url, partial, repo) as transfer,
        progress(file.size, silent=is_small) as show,
    ):

        def wait_for(position: int) -> None:
            is_there = False
            while not is_there:
                is_there = transfer.has_reached(position, POLL_SECONDS)
                arrived = file.size - partial.missing
                show(arrived, f"{file.name}: {size(arrived)} of {size(file.size)}")

        return file.verify(partial.path, wait_for)
