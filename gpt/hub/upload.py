"""Push an export to the Hub, in one commit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from gpt.console import say
from gpt.errors import UserError, first_line
from gpt.hub.export import export
from gpt.inference.loading import LoadedModel
from gpt.records import checkpoint
from gpt.records.run_folder import CONFIG_HEADER, RunFolder, config_text

STATE = RunFolder(Path("run"))  # where the training state goes in the repo


def upload(loaded: LoadedModel, repo_id: str, *, public: bool, with_state: bool) -> str:
    """Returns the repo's URL."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UserError(f"{repo_id} is not a repo's name. Write it as user/name.") from error
    if not get_token():
        raise UserError("You are not logged in to the Hub. Run `hf auth login`, or set HF_TOKEN.")
    contents = _training_state(loaded) if with_state else {}

    api = HfApi()
    with _explained(repo_id):
        url = api.create_repo(repo_id, private=not public, exist_ok=True)
        repo = api.model_info(url.repo_id)
    if not repo.private and not public:
        raise UserError(f"{url.repo_id} is public. Add --public to push to it, or name a new repo.")
    if repo.private and public:
        say(f"{url.repo_id} stays private. You can change that in its settings on the Hub.")

    with tempfile.TemporaryDirectory() as temporary:
        export(loaded, folder := Path(temporary, "export"), url.repo_id)
        contents |= {path.name: path for path in folder.iterdir()}
        present = {sibling.rfilename for sibling in repo.siblings or []}
        replaced = [
            CommitOperationDelete(name)
            for name in sorted(present - contents.keys())
            if with_state and Path(name).is_relative_to(STATE.checkpoints_folder)
        ]
        with _explained(repo_id):
            added = [CommitOperationAdd(name, content) for name, content in contents.items()]
            api.create_commit(url.repo_id, [*added, *replaced], commit_message="Upload with gptlab")
    return str(url)


def _training_state(loaded: LoadedModel) -> dict[str, Path | bytes]:
    """A run folder with one checkpoint, which is all that resuming needs."""
    if loaded.manifest is None:
        raise UserError("--with-state needs a run folder or a checkpoint folder as its MODEL.")
    if problem := checkpoint.damage(loaded.folder):
        raise UserError(f"{loaded.folder} is damaged: {problem}. Name an earlier checkpoint.")
    target = STATE.checkpoint(loaded.manifest.step)
    names = (*checkpoint.FILES, checkpoint.MANIFEST_FILE)
    config = (CONFIG_HEADER + config_text(loaded.manifest.config)).encode()
    return {str(STATE.config_file): config, **{str(target / n): loaded.folder / n for n in names}}


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on whatever its HTTP library raises
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, HfHubHTTPError) else None
        if status == 401:
            raise UserError("The Hub does not accept your token. Run `hf auth login`.") from error
        if status in (403, 404):
            raise UserError(
                f"You have no permission to write to {repo_id}. Check the name before the slash, "
                "and that your token has write access."
            ) from error
        raise UserError(
            f"The upload to {repo_id} failed ({first_line(error)}). Check the network and run the "
            "same command again; a commit is all or nothing."
        ) from error
