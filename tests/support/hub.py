"""As much of the Hugging Face Hub as its real clients need, on a loopback port."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_loopback"


@lru_cache(maxsize=16)  # a large file is asked for in many requests
def sha256_of(data):
    return hashlib.sha256(data).hexdigest()


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = False
    commits: int = 0
    lists_only_names: bool = False

    @property
    def sha(self):
        listing = sorted((file, sha256_of(data)) for file, data in self.files.items())
        return hashlib.sha1(repr(listing).encode()).hexdigest()


def describe(file, repo):
    """Git holds a small file itself, and only a pointer to a large one."""
    blob = data = repo.files[file]
    facts = {"size": len(data)}
    if file.endswith(".safetensors"):
        sha256 = sha256_of(data)
        blob = f"oid sha256:{sha256}".encode()
        facts["lfs"] = {"size": len(data), "sha256": sha256, "pointerSize": len(blob)}
    return facts | {"blobId": hashlib.sha1(b"blob %d\0" % len(blob) + blob).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_): ...

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(f"{self.command} {path}")
        if hub.intercept(self):
            return None
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if path == "/api/whoami-v2":
            return self.reply({"name": "me", "orgs": []}) if self.is_known() else self.fail(401)
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = self.body
            return self.reply({})
        name, action = re.match(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*|)$", path
        ).groups()
        repo = hub.repos.get(name)
        if repo is None or (repo.private and not self.is_known()):
            return self.fail(404, "RepoNotFound")
        verb, _, rest = action.strip("/").partition("/")
        route = getattr(self, f"on_{verb.replace('-', '_') or 'revision'}", None)
        return route(name, repo, rest.partition("/")[2]) if route else self.fail(404)

    do_HEAD = do_POST = do_PUT = do_GET

    def is_known(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def create(self, request):
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        if not self.is_known() or not name.startswith("me/"):
            return self.fail(403 if self.is_known() else 401)
        answer = {"url": f"{self.server.url}/{name}"}
        if name in self.server.repos:
            return self.reply(answer, 409)
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repos[name] = Repo(private=bool(private))
        return self.reply(answer)

    def on_revision(self, name, repo, _):
        siblings = [{"rfilename": file} for file in repo.files]
        if "blobs=true" in self.path.lower() and not repo.lists_only_names:
            siblings = [entry | describe(entry["rfilename"], repo) for entry in siblings]
        self.reply({"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings})

    def entries(self, repo):
        folders = {file.rpartition("/")[0] for file in repo.files} - {""}
        return [{"type": "directory", "path": folder, "oid": "0"} for folder in folders] + [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in repo.files.items()
        ]

    def on_tree(self, _, repo, folder):
        deep = "recursive=true" in self.path.lower()
        inside = (entry for entry in self.entries(repo) if entry["path"].startswith(folder))
        self.reply([e for e in inside if deep or e["path"].rpartition("/")[0] == folder])

    def on_paths_info(self, _, repo, __):
        self.reply([e for e in self.entries(repo) if e["path"] in unquote(self.body.decode())])

    def on_resolve(self, _, repo, file):
        if file not in repo.files:
            return self.fail(404, "EntryNotFound")
        data = repo.files[file]
        headers = {"X-Repo-Commit": repo.sha, "ETag": f'"{sha256_of(data)[:40]}"'}
        if not (wanted := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(data, 200, headers)
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.reply(memoryview(data)[first : last + 1], 206, headers)

    def on_preupload(self, *_):
        def mode(file):
            return "lfs" if file["path"].endswith((".safetensors", ".png")) else "regular"

        files = json.loads(self.body)["files"]
        answers = [{"path": f["path"], "uploadMode": mode(f), "shouldIgnore": False} for f in files]
        self.reply({"files": answers})

    def on_info(self, *_):  # the LFS batch call
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def on_commit(self, name, repo, _):
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        url = f"{self.server.url}/{name}/commit/{repo.sha}"
        self.reply({"commitUrl": url, "commitOid": repo.sha})

    def fail(self, status, code=None):
        self.reply({"error": "refused"}, status, {"X-Error-Code": code} if code else {})

    def reply(self, content, status=200, headers=None):
        is_raw = isinstance(content, bytes | memoryview)
        data = content if is_raw else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a download's streams all connect at once


@contextmanager
def serve_hub(home):
    """`intercept` may answer a request itself. `env` points a child process at the server."""
    with Server(("127.0.0.1", 0), Handler) as hub:
        hub.repos, hub.blobs, hub.requests, hub.intercept = {}, {}, [], lambda request: False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()
