"""Datasets from the Hub: killed launches, bad servers, changed revisions and full disks."""

import random
import resource
import signal
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.hub import TOKEN, Repo, serve_hub
from support.processes import Forked, run_ranks, wait_until
from support.runs import train, train_args

from gpt import files
from gpt.data import download
from gpt.data.dataset import fetch

FOLDER = Path("datasets/me/tokens")
TRAIN, VALIDATION, RECORD = "train.safetensors", "validation.safetensors", "gptlab-dataset.json"
LISTING = "/api/datasets/me/tokens"
MIB = 2**20


def revision(seed):
    noise = random.Random(seed).randbytes
    return {RECORD: noise(50), VALIDATION: noise(MIB), TRAIN: noise(3 * MIB)}


@pytest.fixture
def repo(hub, monkeypatch):
    """me/tokens, on a server at which this process too is pointed."""
    # Not at the top: a forked child imports this module before it is given the server's address.
    from huggingface_hub import constants

    Path("token").write_text(TOKEN)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path("token").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    hub.repos["me/tokens"] = Repo(revision(0), private=True)
    return hub.repos["me/tokens"]


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between attempts, which are noted and skipped."""
    noted = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=noted.append, time=time.time))
    return noted


def plant(hub, target, *faults):
    """Answer the next requests for `target` with `faults`. Returns the Range of each request."""
    ranges, left = [], list(faults)

    def intercept(request):
        if request.command != "GET" or not request.path.partition("?")[0].endswith(target):
            return False
        ranges.append(request.headers.get("Range"))
        if not left:
            return False
        left.pop(0)(request)
        return True

    hub.intercept = intercept
    return ranges


def status(code, headers=None):
    return lambda request: request.reply({"error": "not now"}, code, headers)


def drop(request): ...


def silence(request):
    request.rfile.read(1)  # until the client leaves


def cut(count, then=drop, *, ignore_range=False):
    """Promise the rest of the training file, and send `count` bytes of it."""

    def fault(request):
        data = request.server.repos["me/tokens"].files[TRAIN]
        start = 0 if ignore_range else int(request.headers.get("Range", "bytes=0-")[6:-1])
        request.send_response(206 if start else 200)
        request.send_header("Content-Length", len(data) - start)
        if start:
            request.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        request.end_headers()
        request.wfile.write(data[start : start + count])
        then(request)

    return fault


def contents():
    paths = (path for path in FOLDER.rglob("*") if path.is_file())
    return {str(path.relative_to(FOLDER)): path.read_bytes() for path in paths}


def fetched():
    assert fetch("me/tokens", Path("datasets")) == FOLDER
    return contents()


def launch():
    return train("run", data__dataset="me/tokens")


def partials():
    return list(FOLDER.glob(f".gptlab-downloading/{TRAIN}.*"))


def interrupt(hub):
    """Leave all but the last 2 MiB of the training file behind."""
    plant(hub, TRAIN, cut(MIB), status(403))
    launch().refused("HTTP 403")


def test_a_slow_download_happens_once_while_the_ranks_wait_and_then_needs_no_network(hub):
    hub.repos["me/tokens"] = Repo({p.name: p.read_bytes() for p in Path("datasets/tiny").iterdir()})

    def is_the_download(request):
        return request.startswith("GET") and request.endswith("train.safetensors")

    hub.intercept = lambda _: is_the_download(hub.requests[-1]) and time.sleep(5)
    settings = {"data__dataset": "me/tokens", "train__collective_timeout": 3}
    run_ranks(2, *train_args("run", **settings), env=hub.env)
    assert sum(map(is_the_download, hub.requests)) == 1

    hub.requests.clear()
    Forked(*train_args("again", **settings), env=hub.env).wait().ok()
    assert hub.requests == []


def test_a_hub_dataset_that_is_missing_or_holds_text_is_explained(hub):
    hub.repos["me/text"] = Repo({"data.jsonl": b"{}"})
    for name, remedy in [("me/text", "gptlab prepare"), ("me/absent", "hf auth login")]:
        Forked(*train_args("run", data__dataset=name), env=hub.env).wait().refused(name, remedy)


def test_a_killed_download_carries_on_from_its_last_byte(hub, repo):
    ranges = plant(hub, TRAIN, cut(MIB + 7, silence))
    first = Forked(*train_args("run", data__dataset="me/tokens"), env=hub.env)
    wait_until(lambda: [path.stat().st_size for path in partials()] == [MIB + 7])
    first.signal(signal.SIGKILL)
    first.wait()
    assert not list(FOLDER.glob("*.safetensors"))

    hub.requests.clear()
    assert fetched() == repo.files
    assert ranges == [None, f"bytes={MIB + 7}-"]
    assert len(hub.requests) == 2  # the listing and that one


@pytest.mark.parametrize("has_checksums", [True, False])
def test_nothing_of_an_earlier_revision_is_continued_or_kept(hub, repo, has_checksums):
    repo.lists_only_names = not has_checksums
    interrupt(hub)
    repo.files = revision(1)
    stale, seen = partials(), []
    ranges = plant(hub, TRAIN, lambda _: seen.extend(path.exists() for path in stale))
    assert fetched() == revision(1)
    assert (ranges, seen) == ([None, None], [False])


def test_a_commit_that_leaves_the_tokens_alone_costs_nothing(hub, repo):
    interrupt(hub)
    repo.files["README.md"] = b"new"
    ranges = plant(hub, TRAIN)
    assert fetched() == revision(0)
    assert ranges == [f"bytes={MIB}-"]


def test_every_file_is_asked_for_by_the_commit_that_was_listed(hub, repo):
    fetched()
    start = f"GET /datasets/me/tokens/resolve/{repo.sha}"
    assert hub.requests[-3:] == [f"{start}/{name}" for name in (RECORD, VALIDATION, TRAIN)]


def test_a_lone_token_file_is_used_if_it_is_the_hubs_and_never_replaced(hub, repo):
    FOLDER.mkdir(parents=True)
    (FOLDER / VALIDATION).write_bytes(other := revision(1)[VALIDATION])
    launch().refused(str(FOLDER / VALIDATION), "present revision", "move it")
    assert contents() == {VALIDATION: other}

    (FOLDER / VALIDATION).write_bytes(repo.files[VALIDATION])
    ranges = plant(hub, VALIDATION)
    assert fetched() == repo.files
    assert ranges == []


@pytest.mark.parametrize("length", [MIB, 4 * MIB])
def test_a_damaged_partial_file_is_fetched_again(hub, repo, length):
    interrupt(hub)
    partials()[0].write_bytes(bytes(length))
    assert fetched() == repo.files


@pytest.mark.parametrize(("name", "length"), [(TRAIN, 3 * MIB), (RECORD, 50), (RECORD, 51)])
def test_wrong_bytes_never_get_into_place(hub, repo, name, length):
    ranges = plant(hub, name, *3 * [lambda request: request.reply(bytes(length))])
    launch().refused(name, "checksum")
    assert ranges == [None, None]
    assert [path.name for path in FOLDER.iterdir()] == [".gptlab-downloading"]


@pytest.mark.parametrize("is_whole", [False, True])
def test_the_clients_partial_files_go_and_the_users_files_stay(repo, is_whole):
    cache = ".cache/huggingface/download"
    kept = dict.fromkeys(["a.incomplete", ".cache/b.incomplete", f"{cache}/c.metadata"], b"mine")
    left = {f"{cache}/hash.etag.{attempt}.incomplete": b"half" for attempt in range(2)}
    (FOLDER / cache).mkdir(parents=True)
    for name, data in (kept | left | (repo.files if is_whole else {})).items():
        (FOLDER / name).write_bytes(data)
    assert fetched() == repo.files | kept


def test_the_disk_must_have_room_for_what_is_missing_and_no_more(hub, repo, monkeypatch):
    interrupt(hub)
    hub.requests.clear()
    monkeypatch.setattr(files, "free_space", lambda _: 2 * MIB - 1)
    launch().refused("another 2.0 MiB", str(FOLDER), "Make room")
    assert hub.requests == [f"GET {LISTING}"]
    monkeypatch.setattr(files, "free_space", lambda _: 2 * MIB)
    assert fetched() == repo.files


def limit_files_to_2_mib():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))


def test_a_disk_that_fills_meanwhile_is_not_blamed_on_the_network(hub, repo):
    ranges, args = plant(hub, TRAIN), train_args("run", data__dataset="me/tokens")
    Forked(*args, env=hub.env, before=limit_files_to_2_mib).wait().refused("Cannot write", TRAIN)
    assert fetched() == repo.files
    assert ranges == [None, f"bytes={2 * MIB}-"]


@pytest.mark.parametrize("target", [LISTING, TRAIN])
def test_passing_faults_are_retried_with_longer_pauses(hub, repo, pauses, target, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    plant(hub, target, status(429), status(500), status(503), drop, silence)
    assert fetched() == repo.files
    assert pauses == [1, 2, 4, 8, 16]


def test_the_wait_that_the_server_asks_for_is_kept(hub, repo, pauses):
    asks = [
        {"Retry-After": "17"},
        {"Retry-After": formatdate(time.time() + 300, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=55'},
        {"RateLimit": '"resolvers";r=9;t=55'},
        {"Retry-After": "soon"},
    ]
    plant(hub, TRAIN, *(status(429, headers) for headers in asks))
    assert fetched() == repo.files
    assert pauses == [17, pytest.approx(295, abs=5), 55, 8, 16]


def test_a_wait_of_hours_is_left_to_the_user(hub, repo, pauses):
    plant(hub, TRAIN, status(429, {"Retry-After": "7200"}))
    launch().refused("HTTP 429", "Wait 2:00:00")
    assert pauses == []


def test_progress_starts_the_count_again(hub, repo, pauses, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    ranges = plant(hub, TRAIN, *10 * [cut(1000)], cut(1000, silence))
    assert fetched() == repo.files
    assert ranges == [None, *(f"bytes={1000 * n}-" for n in range(1, 12))]
    assert pauses == 11 * [1]


@pytest.mark.parametrize(
    ("target", "fault"),
    [(LISTING, status(503)), (TRAIN, drop), (TRAIN, cut(1000, ignore_range=True))],
)
def test_a_server_that_keeps_failing_ends_in_one_message(hub, repo, pauses, target, fault):
    ranges = plant(hub, target, *9 * [fault])
    launch().refused("me/tokens", "8 times in a row", "same command again")
    assert (len(ranges), pauses) == (8, [1, 2, 4, 8, 16, 32, 60])


def test_a_server_that_ignores_the_range_still_gives_the_right_file(hub, repo):
    ranges = plant(hub, TRAIN, cut(MIB + 7), cut(3 * MIB, ignore_range=True))
    assert fetched() == repo.files
    assert ranges == [None, f"bytes={MIB + 7}-"]


@pytest.mark.parametrize("target", [LISTING, TRAIN])
@pytest.mark.parametrize("code", [401, 403, 404])
def test_a_refusal_is_not_retried(hub, repo, target, code):
    ranges = plant(hub, target, status(code))
    launch().refused(f"HTTP {code}: not now", "hf auth login")
    assert len(ranges) == 1


def test_a_file_too_large_for_http_is_left_to_the_client(repo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 2 * MIB)
    launch().refused(TRAIN, "hf download me/tokens")


def test_a_redirect_to_another_host_keeps_the_range_and_loses_the_token(hub, repo, tmp_path):
    interrupt(hub)
    seen = []

    def note(request):
        seen.append((request.headers.get("Authorization"), request.headers.get("Range")))

    with serve_hub(tmp_path) as storage:
        storage.repos["me/tokens"], storage.intercept = Repo(repo.files), note

        def redirect(request):
            note(request)
            request.reply(b"", 302, {"Location": storage.url + request.path})

        plant(hub, TRAIN, redirect)
        assert fetched() == repo.files
    assert seen == [(f"Bearer {TOKEN}", f"bytes={MIB}-"), (None, f"bytes={MIB}-")]
