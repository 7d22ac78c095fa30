"""Datasets from the Hub: killed launches, bad servers, changed revisions and full disks."""

import os
import random
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save
from support.hub import TOKEN, Repo, serve_hub
from support.processes import Forked, run_ranks, wait_until
from support.runs import train, train_args

from gpt import files
from gpt.data import download
from gpt.data.checksums import full_checksum
from gpt.data.dataset import fetch
from gpt.data.download import hub_file, partial_file, transfer
from gpt.data.download.retries import Retries
from gpt.data.token_file import TokenFile

FOLDER = Path("datasets/me/tokens")
TRAIN, VALIDATION, RECORD = "train.safetensors", "validation.safetensors", "gptlab-dataset.json"
LISTING = "/api/datasets/me/tokens"
MIB = 2**20
PIECE = MIB // 2
PROBE = "bytes=0-0"
SERVE = object()  # a fault returns this to let the server answer after all
REAL_SLEEP = Retries.sleep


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
    monkeypatch.setattr(Retries, "sleep", lambda _, seconds: noted.append(seconds))
    return noted


def use_small_pieces_and_obey_ctrl_c():
    partial_file.PIECE_BYTES = PIECE
    # A suite that was started in the background has SIGINT ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def pieces(monkeypatch):
    """The training file comes in six pieces. Returns the Range of each."""
    monkeypatch.setattr(partial_file, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(hub_file, "BLOCK_BYTES", PIECE // 3)
    return [*(f"bytes={n * PIECE}-{(n + 1) * PIECE - 1}" for n in range(5)), f"bytes={5 * PIECE}-"]


@pytest.fixture
def storage(hub, repo, tmp_path):
    """Another host with the same files, and `redirect`, an answer that sends a request there."""
    with serve_hub(tmp_path) as server:
        server.repos["me/tokens"] = Repo(repo.files)
        server.redirect = lambda request: request.reply(
            b"", 302, {"Location": server.url + request.path}
        )
        yield server


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read whole for the checksum of their tokens alone."""
    names, checksum = [], TokenFile.checksum
    monkeypatch.setattr(TokenFile, "checksum", lambda f: names.append(f.path.name) or checksum(f))
    return names


def plant(hub, target, *faults):
    """Answer the next requests for `target` with `faults`. Returns the Range of each request."""
    ranges, left = [], list(faults)

    def intercept(request):
        if request.command != "GET" or not request.path.partition("?")[0].endswith(target):
            return False
        ranges.append(request.headers.get("Range"))
        try:
            fault = left.pop(0)
        except IndexError:
            return False
        return fault(request) is not SERVE

    hub.intercept = intercept
    return ranges


def status(code, headers=None):
    return lambda request: request.reply({"error": "not now"}, code, headers)


def serve(request):
    return SERVE


def drop(request): ...


def silence(request):
    request.rfile.read(1)  # until the client leaves


def first_byte(request):
    return int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])


def cut(count, then=drop, *, ignore_range=False):
    """Promise the rest of the training file, and send `count` bytes of it."""

    def fault(request):
        data = request.server.repos["me/tokens"].files[TRAIN]
        start = 0 if ignore_range else first_byte(request)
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
    return list(FOLDER.glob(f".gptlab-downloading/{TRAIN}.{16 * '?'}"))


def journal():
    """How far each piece of the training file has come."""
    paths = FOLDER.glob(f".gptlab-downloading/{TRAIN}.*.journal")
    return [int(position) for path in paths for position in np.fromfile(path, "<u8")[::2]]


def streams():
    return [thread for thread in threading.enumerate() if thread.name == "download"]


def interrupt(hub):
    """Leave all but the last 2 MiB of the training file behind."""
    plant(hub, TRAIN, cut(MIB), status(403))
    launch().refused("HTTP 403")


@pytest.mark.slow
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


def test_a_hub_dataset_that_is_missing_or_holds_text_is_explained(hub, repo):
    hub.repos["me/text"] = Repo({"data.jsonl": b"{}"})
    for name, remedy in [("me/text", "gptlab prepare"), ("me/absent", "hf auth login")]:
        train("run", data__dataset=name).refused(name, remedy)


def test_a_killed_download_carries_on_from_its_last_byte(hub, repo):
    ranges = plant(hub, TRAIN, cut(MIB + 7, silence))
    first = Forked(*train_args("run", data__dataset="me/tokens"), env=hub.env)
    wait_until(lambda: journal() == [MIB + 7])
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
    monkeypatch.setattr(transfer, "TIMEOUT_SECONDS", 0.5)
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
    monkeypatch.setattr(transfer, "TIMEOUT_SECONDS", 0.5)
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


def test_a_redirect_to_another_host_keeps_the_range_and_loses_the_token(hub, repo, storage):
    interrupt(hub)
    seen = []

    def note(request):
        seen.append((request.headers.get("Authorization"), request.headers.get("Range")))

    storage.intercept = note
    plant(hub, TRAIN, lambda request: note(request) or storage.redirect(request))
    assert fetched() == repo.files
    assert seen == [(f"Bearer {TOKEN}", f"bytes={MIB}-"), (None, f"bytes={MIB}-")]


def test_an_expired_link_is_replaced_by_asking_the_hub_again(hub, repo, storage, pauses):
    ranges = plant(hub, TRAIN, *3 * [storage.redirect])
    plant(storage, TRAIN, cut(MIB), status(403))
    assert fetched() == repo.files
    assert ranges == [None, f"bytes={MIB}-", f"bytes={MIB}-"]
    assert pauses == [1, 2]


def test_a_storage_host_that_always_refuses_is_not_blamed_on_the_token(hub, storage):
    plant(hub, TRAIN, *8 * [storage.redirect])
    plant(storage, TRAIN, *8 * [status(403)])
    assert "hf auth" not in launch().refused("HTTP 403", "8 times in a row").err


def test_a_refusal_after_a_redirect_within_the_hub_is_not_retried(hub, repo, pauses):
    plant(hub, TRAIN, status(307, {"Location": f"/datasets/me/renamed/{TRAIN}"}), status(403))
    launch().refused("HTTP 403", "hf auth login")
    assert pauses == []


def together(*faults):
    """Answers for the probe and then for the pieces, none given until all are asked for."""
    everyone = threading.Barrier(len(faults), timeout=60)

    def held(fault):
        return lambda request: (everyone.wait(), fault(request))[1]

    return [serve, *map(held, faults)]


def test_the_pieces_come_at_once_and_each_once_also_off_the_main_thread(hub, repo, pieces):
    ranges = plant(hub, TRAIN, *together(*6 * [serve]))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fetched).result() == repo.files
    assert sorted(ranges) == sorted([PROBE, *pieces])


def test_threads_switch_sooner_during_a_download_and_only_then(hub, repo):
    usual, seen = sys.getswitchinterval(), []
    plant(hub, TRAIN, cut(1000), lambda _: seen.append(sys.getswitchinterval()), status(401))
    launch().refused("HTTP 401")
    assert seen[0] < usual == sys.getswitchinterval()


def test_fewer_streams_than_pieces_take_them_in_order(hub, repo, pieces, monkeypatch):
    monkeypatch.setattr(transfer, "STREAMS", 1)
    ranges = plant(hub, TRAIN)
    assert fetched() == repo.files
    assert ranges == [PROBE, *pieces]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_every_piece_carries_on_from_its_last_byte(hub, repo, pieces, number, monkeypatch):
    plant(hub, TRAIN, serve, *6 * [cut(1007, silence)])
    args = train_args("run", data__dataset="me/tokens")
    first = Forked(*args, env=hub.env, before=use_small_pieces_and_obey_ctrl_c)
    reached = [n * PIECE + 1007 for n in range(6)]
    wait_until(lambda: journal() == reached)
    first.signal(number)
    err = first.wait().err
    assert "Traceback" not in err
    assert "Retry" not in err  # it has not waited for the silent streams to time out

    monkeypatch.setattr(files, "free_space", lambda _: 3 * MIB - 6 * 1007 - 1)
    launch().refused("Make room")
    monkeypatch.setattr(files, "free_space", lambda _: 3 * MIB - 6 * 1007)
    ranges = plant(hub, TRAIN)
    assert fetched() == repo.files
    rests = [f"bytes={start}-{piece.partition('-')[2]}" for start, piece in zip(reached, pieces)]
    assert sorted(ranges) == sorted([PROBE, *rests])


def test_a_partial_file_without_a_journal_is_taken_for_the_files_start(hub, repo, request):
    interrupt(hub)
    for path in FOLDER.rglob("*.journal"):
        path.unlink()
    pieces = request.getfixturevalue("pieces")
    ranges = plant(hub, TRAIN)
    assert fetched() == repo.files
    assert sorted(ranges) == sorted([PROBE, *pieces[2:]])


@pytest.mark.parametrize("damage", [b"", b"short", bytes(96), 96 * b"\xff"])
def test_a_damaged_journal_still_gives_the_right_file(hub, repo, pieces, damage):
    plant(hub, TRAIN, serve, *6 * [cut(1000)], *6 * [status(403)])
    launch().refused("HTTP 403")
    wait_until(lambda: not streams())
    plant(hub, TRAIN)
    next(FOLDER.rglob(f"{TRAIN}.*.journal")).write_bytes(damage)
    assert fetched() == repo.files


def whole_file(request):
    del request.headers["Range"]
    return SERVE


def test_a_server_without_ranges_sends_the_file_on_one_stream(hub, repo, pieces):
    ranges = plant(hub, TRAIN, *9 * [whole_file])
    assert fetched() == repo.files
    assert ranges == [PROBE, None]


def test_a_piece_is_cut_out_of_an_answer_that_ignores_its_range(hub, repo, pieces, pauses):
    plant(hub, TRAIN, serve, *6 * [whole_file])
    assert fetched() == repo.files
    assert pauses == []


def test_a_file_without_a_checksum_comes_on_one_stream_and_must_have_its_size(hub, repo, pieces):
    repo.lists_only_names = True
    ranges = plant(hub, TRAIN, lambda request: request.reply(bytes(3 * MIB + 5)))
    assert fetched() == repo.files
    assert ranges == [None, None]


def test_streams_that_fail_together_share_one_pause(hub, repo, pieces, pauses):
    plant(hub, TRAIN, *together(*6 * [status(429, {"Retry-After": "17"})]))
    assert fetched() == repo.files
    assert pauses == [17]


def test_a_refusal_ends_the_streams_that_are_pausing(hub, repo, pieces, monkeypatch):
    is_pausing = threading.Event()
    monkeypatch.setattr(Retries, "sleep", lambda *args: is_pausing.set() or REAL_SLEEP(*args))

    def refuse(request):
        is_pausing.wait()
        status(401)(request)

    ranges = plant(hub, TRAIN, *together(refuse, *5 * [status(429, {"Retry-After": "800"})]))
    launch().refused("HTTP 401")
    wait_until(lambda: not streams())
    assert len(ranges) == 7


@pytest.fixture
def tokens(repo, pieces):
    """The repo holds real token files, with other tensors on both sides of the tokens."""
    ids = np.random.default_rng(0).integers(0, 257, 3 * MIB // 2, np.uint16)
    others = {"before": np.ones(9, np.int64), "behind": np.ones(9, np.uint8)}
    repo.files = {
        TRAIN: save({"tokens": ids, **others}),
        VALIDATION: save({"tokens": ids[:9000]}),
    }


@pytest.mark.parametrize("state", ["new", "interrupted", "half there", "without checksums"])
def test_the_first_start_reads_no_file_again(hub, repo, tokens, reads, state):
    repo.lists_only_names = state == "without checksums"
    if state == "interrupted":
        plant(hub, TRAIN, serve, serve, serve, status(403))
        launch().refused("HTTP 403")
        wait_until(lambda: not streams())
    if state == "half there":
        FOLDER.mkdir(parents=True)
        (FOLDER / TRAIN).write_bytes(repo.files[TRAIN])
    launch().ok()
    opened = [TokenFile.open(FOLDER / name, 257) for name in (TRAIN, VALIDATION)]
    remembered = [full_checksum(file) for file in opened]
    assert reads == []
    assert remembered == [file.checksum() for file in opened]


def test_hashing_keeps_up_with_the_download(hub, repo, pieces, monkeypatch):
    has_begun, pread = threading.Event(), os.pread

    def read(descriptor, count, offset):
        if offset > 2 * MIB:
            has_begun.set()
        return pread(descriptor, count, offset)

    def hold_the_last_piece(request):
        if request.headers.get("Range") == pieces[-1]:
            waits.append(has_begun.wait(60))

    waits, hub.intercept = [], hold_the_last_piece
    monkeypatch.setattr(os, "pread", read)
    assert fetched() == repo.files
    assert waits == [True]


def edit(path, *, hide=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff\xff")
    if hide:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("moment", ["before the rename", "at the rename", "afterwards"])
def test_an_edit_of_a_file_that_has_just_arrived_is_noticed(hub, tokens, moment, monkeypatch):
    path, publish = FOLDER / VALIDATION, files.publish

    def edit_partial(_):
        edit(next(FOLDER.glob(f".gptlab-downloading/{VALIDATION}.{16 * '?'}")), hide=True)
        return SERVE

    def publish_and_edit(finished, target):
        publish(finished, target)
        if target == path:
            edit(path)

    if moment == "before the rename":
        plant(hub, TRAIN, edit_partial)
    if moment == "at the rename":
        monkeypatch.setattr(files, "publish", publish_and_edit)
    fetched()
    if moment == "afterwards":
        edit(path, hide=True)
    file = TokenFile.open(path, 257)
    assert 0xFFFF in file.tokens
    assert full_checksum(file) == file.checksum()


def test_a_download_needs_no_cache(repo, tokens, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("tiny.yaml").absolute()))
    assert fetched() == repo.files
