"""Download a dataset from the Hub, carrying on from wherever an earlier launch was cut off.

huggingface_hub's own download starts again from zero in each process, so only its plumbing is used.
"""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

from gpt import files
from gpt.console import duration, progress, say, size
from gpt.data.dataset_folder import RECORD_FILE, TRAIN_FILE, VALIDATION_FILE
from gpt.data.token_file import CONVERT_HINT
from gpt.errors import UserError
from gpt.hub_client import hub_reason

T = TypeVar("T")

PARTIAL_FOLDER = f"{files.SCRATCH}downloading"
# Says where a folder's tokens came from, as a local folder's name can look like a Hub id.
ORIGIN_FILE = ".gptlab-origin.json"
TIMEOUT_SECONDS = 30.0
# Seconds before each retry. The list starts over whenever new bytes have arrived.
PAUSES: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 60)
LONGEST_WAIT_SECONDS = 900


@dataclass(frozen=True)
class HubFile:
    name: str
    url: str
    size: int
    sha256: str | None
    git_id: str | None
    """What the Hub has in place of a sha256, for a small file that git holds itself."""

    @property
    def checksum(self) -> str | None:
        return self.sha256 or self.git_id

    def partial(self, folder: Path) -> Path:
        """Named after the content, or else after the revision, which the URL holds."""
        key = hashlib.sha256((self.checksum or self.url).encode()).hexdigest()
        return folder / PARTIAL_FOLDER / f"{self.name}.{key[:16]}"

    def matches(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        if not self.checksum:
            return True
        digest = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % self.size)
        with path.open("rb") as content:
            return hashlib.file_digest(content, lambda: digest).hexdigest() == self.checksum


def download(repo: str, folder: Path) -> None:
    """Fill `folder` from one revision of `repo`. The caller keeps other processes out."""
    offered, is_public = _Retries(repo).call(lambda: _list_files(repo))
    wanted = [file for file in offered if not _is_in_place(file, repo, folder)]
    partials = {file: file.partial(folder) for file in wanted}
    with files.writing(folder):
        _remove_client_partials(folder)
        (folder / PARTIAL_FOLDER).mkdir(parents=True, exist_ok=True)
        for stale in set((folder / PARTIAL_FOLDER).iterdir()) - set(partials.values()):
            files.remove(stale)
        for partial in partials.values():
            partial.touch()

    held = sum(min(partial.stat().st_size, file.size) for file, partial in partials.items())
    missing = sum(file.size for file in wanted) - held
    if missing > (free := files.free_space(folder)):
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
    # Only now that all are whole, so that a launch which is cut off leaves no half of a pair.
    with files.writing(folder):
        for file, partial in partials.items():
            files.publish(partial, folder / file.name)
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
    """huggingface_hub leaves one for each attempt that was killed, and never reads it again."""
    for partial in folder.glob(".cache/huggingface/download/*.incomplete"):
        with suppress(OSError):
            partial.unlink()


def _list_files(repo: str) -> tuple[list[HubFile], bool]:
    """The files, with the record before the tokens that mark the end, and whether it is public."""
    from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url

    info = HfApi().dataset_info(repo, files_metadata=True, timeout=TIMEOUT_SECONDS)
    entries = {entry.rfilename: entry for entry in info.siblings or []}
    if not {TRAIN_FILE, VALIDATION_FILE} <= entries.keys():
        raise UserError(
            f"The Hub dataset {repo} lacks {TRAIN_FILE} or {VALIDATION_FILE}. If it holds "
            f"text, tokenise it with `gptlab prepare {repo} --out DIR`. {CONVERT_HINT}"
        )
    offered = []
    for entry in filter(None, map(entries.get, (RECORD_FILE, VALIDATION_FILE, TRAIN_FILE))):
        name = entry.rfilename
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
    if not file.checksum or not file.matches(path):
        raise UserError(
            f"{path} cannot be matched to the present revision of {repo}, from which the other "
            "token file would come. Delete it or move it away, then run the same command again."
        )
    return True


def _complete(file: HubFile, partial: Path, repo: str) -> None:
    """Fetch the rest of a file and verify it. A damaged one gets one more try, from its start."""
    is_small = file.name == RECORD_FILE
    for is_last_try in (False, True):
        with partial.open("ab") as out, progress(file.size, silent=is_small) as show:
            for chunk in _chunks(file, out.tell(), _Retries(repo)):
                out.write(chunk)
                out.flush()
                show(out.tell(), f"{file.name}: {size(out.tell())} of {size(file.size)}")
        if file.matches(partial):
            return
        partial.unlink()
        if not is_last_try:
            say(f"{file.name} does not have the Hub's size and checksum. Downloading it again")
    raise UserError(
        f"{file.name} of {repo} arrived twice without the size and checksum that the Hub gives. "
        "Check the disk and any proxy or HF_ENDPOINT, then run the same command again."
    )


def _chunks(file: HubFile, position: int, retries: "_Retries") -> Iterator[bytes]:
    """The file from `position` on, over as many requests as that takes."""
    while position < file.size:
        try:
            for chunk in _request(file.url, position):
                position += len(chunk)
                retries.failures = 0
                yield chunk
                if position > file.size:
                    return
            if position < file.size:
                raise EOFError("the answer ended early")
        except Exception as error:
            retries.wait(error)


def _request(url: str, position: int) -> Iterator[bytes]:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if position:
        headers["Range"] = f"bytes={position}-"
    # The session follows redirects, and drops the token from one that leads to another origin.
    with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        # A server may ignore Range, and send what we have already.
        start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        surplus = position - (int(start[1]) if start else 0)
        if surplus < 0:
            raise EOFError("the answer was another part of the file")
        for chunk in response.iter_bytes():
            if len(chunk) > surplus:
                yield chunk[surplus:]
            surplus = max(0, surplus - len(chunk))


@dataclass
class _Retries:
    repo: str
    failures: int = 0

    def call(self, request: Callable[[], T]) -> T:
        while True:
            try:
                return request()
            except UserError:
                raise
            except Exception as error:  # the client passes on whatever its HTTP library raises
                self.wait(error)

    def wait(self, error: Exception) -> None:
        """Pause before the next attempt, or give up if there should be none."""
        from huggingface_hub.errors import HfHubHTTPError, HTTPError

        cause, asked = hub_reason(error), 0.0
        may_pass = isinstance(error, HTTPError | EOFError)
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            may_pass = status in (408, 429) or status >= 500
            asked = _wait_asked_for(error.response.headers)

        failed = f"Downloading {self.repo} from the Hub failed ({cause:.300})"
        again = "run the same command again, which carries on from what has arrived."
        if not may_pass:
            raise UserError(
                f"{failed}. Check data.dataset and, for a private or gated dataset, "
                "`hf auth login`. Then run the same command again."
            ) from error
        if asked > LONGEST_WAIT_SECONDS:
            raise UserError(f"{failed}. Wait {duration(asked)}, as it asks, and {again}") from error
        if self.failures == len(PAUSES):
            raise UserError(
                f"{failed} {self.failures + 1} times in a row. Check the network, and {again}"
            ) from error
        pause = max(asked, PAUSES[self.failures])
        self.failures += 1
        say(f"{failed}. Retry {self.failures} of {len(PAUSES)} in {pause:.0f} s")
        time.sleep(pause)


def _wait_asked_for(headers: Mapping[str, str]) -> float:
    """Retry-After, as seconds or as a date, or else the end of the Hub's own rate limit."""
    from huggingface_hub.utils import parse_ratelimit_headers

    after = headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        if after.isdigit():
            return int(after)
        return parsedate_to_datetime(after).timestamp() - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
