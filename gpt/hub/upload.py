"""Push an export to the Hub, in one commit that replaces only what gptlab put there."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from gpt import files
from gpt.config.origin import CONFIG_HEADER, has_our_header
from gpt.console import say
from gpt.errors import UserError
from gpt.hub.export import export
from gpt.hub.ownership import EXPORT_FILES, our_files
from gpt.hub.privacy import Redactor
from gpt.hub_client import hub_reason, hub_status
from gpt.inference.loading import LoadedModel, checkpoint_code
from gpt.model.weights import METADATA_KEY, read_metadata, read_tensors, save_tensors
from gpt.parts.code import Code
from gpt.parts.trust import check_trusted, remember, unknown_files
from gpt.records import checkpoint
from gpt.records.checkpoint import MANIFEST_FILE, Manifest
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.local_paths import LOCAL_PATH, paths_in, replace_paths
from gpt.records.run_folder import RunFolder, config_text, read_record

STATE = RunFolder(Path("run"))  # where the training state goes in the repo
STATE_MANIFEST = re.compile(rf"{STATE.checkpoints_folder}/step-\d+/{MANIFEST_FILE}")


@dataclass(frozen=True)
class Remote:
    """A repo as it was at one commit."""

    info: ModelInfo
    downloads: Path

    @property
    def names(self) -> set[str]:
        return {entry.rfilename for entry in self.info.siblings or []} - {".gitattributes"}

    def fetch(self, name: str) -> Path:
        repo, commit = self.info.id, self.info.sha
        return Path(HfApi().hf_hub_download(repo, name, revision=commit, cache_dir=self.downloads))

    def checksum(self, name: str) -> str:
        entry = next(entry for entry in self.info.siblings or [] if entry.rfilename == name)
        return entry.lfs.sha256 if entry.lfs else files.checksum(self.fetch(name))

    def states(self) -> list[tuple[Manifest, set[str]]]:
        """Each checkpoint that was uploaded, with the files that are still part of it."""
        found = []
        for name in filter(STATE_MANIFEST.fullmatch, self.names):
            try:
                manifest = read_record(self.fetch(name), Manifest, checkpoint.FORMAT_VERSION)
            except ValueError:
                continue
            sums = {str(Path(name).with_name(n)): value for n, value in manifest.sha256.items()}
            for file, value in (manifest.code.files if manifest.code else {}).items():
                sums |= {
                    str(f / CODE_FOLDER / file): value for f in (STATE.path, Path(name).parent)
                }
            ours = {name} | {n for n in sums.keys() & self.names if self.checksum(n) == sums[n]}
            config = str(STATE.config_file)
            if config in self.names and has_our_header(self.fetch(config)):
                ours.add(config)
            found.append((manifest, ours))
        return found


def upload(
    loaded: LoadedModel,
    repo_id: str,
    *,
    public: bool,
    with_state: bool,
    overwrite: bool = False,
    trust_code: bool = False,
) -> str:
    """Returns the repo's URL."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UserError(f"{repo_id} is not a repo's name. Write it as user/name.") from error
    if not get_token():
        raise UserError("You are not logged in to the Hub. Run `hf auth login`, or set HF_TOKEN.")

    with tempfile.TemporaryDirectory() as temporary:
        contents = _training_state(loaded, Path(temporary), trust_code) if with_state else {}
        api = HfApi()
        with _explained(repo_id):
            url = api.create_repo(repo_id, private=not public, exist_ok=True)
            repo = api.model_info(url.repo_id, files_metadata=True)
        if not repo.private and not public:
            raise UserError(
                f"{url.repo_id} is public. Add --public to push to it, or name a new repo."
            )
        if repo.private and public:
            say(f"{url.repo_id} stays private. You can change that in its settings on the Hub.")

        folder = Path(temporary, "export")
        export(loaded, folder, url.repo_id)
        contents |= {path.name: path for path in folder.iterdir()}
        with _explained(repo_id):
            remote = Remote(repo, Path(temporary, "remote"))
            stale = _check_replaceable(
                remote, set(contents), loaded.manifest, with_state, overwrite
            )
            changes: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, content) for name, content in contents.items()),
                *map(CommitOperationDelete, stale),
            ]
            api.create_commit(
                url.repo_id, changes, commit_message="Upload with gptlab", parent_commit=repo.sha
            )
    if stale:
        say(f"Removed {len(stale)} files of an earlier upload. The repo's history keeps them.")
    return str(url)


def _check_replaceable(
    remote: Remote, new: set[str], run: Manifest | None, with_state: bool, overwrite: bool
) -> list[str]:
    """Refuse to overwrite somebody's work. Returns the files that the new ones make stale."""
    ours = set(our_files(remote.names, remote.fetch, remote.checksum))
    stale = set(ours)
    obstacles = []
    for state, names in remote.states():
        ours |= names
        is_same_run = run is not None and (
            state.run_id == run.run_id or not run.changes_from(state)
        )
        if with_state or not is_same_run:
            stale |= names
        if run and with_state and is_same_run and state.step > run.step:
            obstacles.append(f"this run's state at step {state.step:,}, past step {run.step:,}")
    # Other files are the user's additions to our export, or, if there is none, another model.
    in_the_way = remote.names & (new | set(EXPORT_FILES)) if ours else remote.names
    foreign = in_the_way - ours
    if foreign:
        obstacles.append(f"{min(foreign)}, which gptlab did not write, or which was edited since")
    if obstacles and not overwrite:
        raise UserError(
            f"{remote.info.id} holds {obstacles[0]}. Name a new repo, or add --overwrite to "
            "replace what is in the way."
        )
    return sorted(stale - new)


def _training_state(
    loaded: LoadedModel, scratch: Path, trust_code: bool
) -> dict[str, Path | bytes]:
    """A run folder with one checkpoint, which is all that resuming needs."""
    if loaded.manifest is None:
        raise UserError("--with-state needs a run folder or a checkpoint folder as its MODEL.")
    problem = checkpoint.damage(loaded.folder)
    if problem:
        raise UserError(f"{loaded.folder} is damaged: {problem}. Name an earlier checkpoint.")
    redactor = Redactor.for_model(loaded)
    manifest = redactor.record(loaded.manifest)
    manifest.format = checkpoint.FORMAT_VERSION
    target = STATE.checkpoint(manifest.step)
    parts = Code()
    if manifest.code:
        own = [(kind, manifest.config.choices[kind]) for kind in manifest.code.own_kinds]
        code = checkpoint_code(loaded.folder, loaded.manifest) if own else Code()
        if not trust_code:
            check_trusted(code, loaded.folder)
        parts = redactor.parts(code, own)
        if not unknown_files(code):
            remember(parts)
        manifest.code = manifest.code.model_copy(update={"files": parts.checksums})
    imports = tuple(f"{CODE_FOLDER}/{name}" for name in parts.imports)
    manifest.config = manifest.config.model_copy(update={"imports": imports})
    saved = {name: loaded.folder / name for name in checkpoint.FILES}
    for name in (checkpoint.WEIGHTS_FILE, checkpoint.OPTIMIZER_FILE):
        if _copy_without_paths(saved[name], scratch / name, redactor):
            saved[name] = scratch / name
            manifest.sha256 = manifest.sha256 | {name: files.checksum(saved[name])}
    return {
        str(STATE.config_file): (CONFIG_HEADER + config_text(manifest.config)).encode(),
        str(target / MANIFEST_FILE): manifest.model_dump_json(indent=2).encode() + b"\n",
        **{str(target / name): path for name, path in saved.items()},
        **{
            str(folder / CODE_FOLDER / name): content
            for folder in (STATE.path, target)
            for name, content in parts.files.items()
        },
    }


def _copy_without_paths(source: Path, target: Path, redactor: Redactor) -> bool:
    """Copy a file only if its metadata has a path in an option. Returns whether it did."""
    metadata = read_metadata(source)
    if not any(map(redactor.is_private, paths_in(metadata))):
        return False
    public = replace_paths(metadata, lambda text: LOCAL_PATH if redactor.is_private(text) else text)
    with files.writing(target):
        save_tensors(target, dict(read_tensors(source)), {METADATA_KEY: json.dumps(public)})
    return True


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client passes on whatever its HTTP library raises
        status, reason = hub_status(error), hub_reason(error)
        if status == 401:
            message = f"The Hub does not accept your token ({reason}). Run `hf auth login`."
        elif status is None or status >= 500:
            message = (
                f"The upload to {repo_id} failed ({reason}). Check the network and run the same "
                "command again; a commit is all or nothing."
            )
        else:
            message = (
                f"The Hub refused the upload to {repo_id} ({reason}). Fix that, and run the same "
                "command again."
            )
            if status in (403, 404):
                message += " If you have no permission, check the name before the slash."
        raise UserError(message) from error
