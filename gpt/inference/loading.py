"""Open a MODEL. Only weights and configs are read, and a repository's code is never run."""

from dataclasses import dataclass
from pathlib import Path

from gpt.console import say
from gpt.errors import UserError
from gpt.files import check_name
from gpt.hub_client import hub_reason, is_hub_id
from gpt.inference.foreign import CONFIG_FILES, PICKLED_FILES, TOKENIZER_FILES, read_foreign
from gpt.model.transformer import GPT
from gpt.model.weights import assemble, read_header, read_tensors
from gpt.records.checkpoint import MANIFEST_FILE, WEIGHTS_FILE, Manifest, damage, read_manifest
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder


@dataclass(frozen=True)
class LoadedModel:
    model: GPT
    tokenizer: str
    folder: Path
    manifest: Manifest | None = None
    """Only for a checkpoint of ours."""

    def report(self) -> RunReport | None:
        """The report of the run, if these are the weights that it is about."""
        if self.manifest and self.folder.resolve().parent.name == "checkpoints":
            report = RunFolder(self.folder.resolve().parents[1]).report()
            if report and report.steps == self.manifest.step:
                return None if report.changes_from(self.manifest) else report
        return None


def load_model(name: str | Path) -> LoadedModel:
    """A run folder, a checkpoint folder, an export, a GPT-2 or book-layout folder, or a Hub id."""
    folder = _locate(str(name))
    manifest = None
    if (folder / MANIFEST_FILE).exists():
        if problem := damage(folder, (WEIGHTS_FILE,)):
            raise UserError(
                f"{folder} is damaged: {problem}. Run its train command again to redo the missing "
                "steps, or name an earlier checkpoint's folder."
            )
        manifest = read_manifest(folder)

    path = folder / WEIGHTS_FILE
    if path.is_file() and (header := read_header(path)):
        (config, tokenizer), weights = header, dict(read_tensors(path))
    else:
        config, tokenizer, weights = read_foreign(folder, name)
    return LoadedModel(assemble(config, weights, name), tokenizer, folder, manifest)


def _locate(name: str) -> Path:
    check_name(path := Path(name))
    if path.is_file():
        if path.name not in (WEIGHTS_FILE, *PICKLED_FILES):
            raise UserError(f"{name} is a file. Name the folder that holds the model.")
        return path.parent
    if path.is_dir():
        run = RunFolder(path)
        if run.metrics_file.exists() and run.config_file.exists() and not run.checkpoints():
            raise UserError(f"The run in {name} has no checkpoint. Train it further first.")
        return _result_of(run) if run.checkpoints() else path
    if path.name in ("latest", "best") and path.parent.name == "checkpoints":
        raise UserError(f"The link {name} is missing. Name a step's folder beside it.")
    if not is_hub_id(name):
        raise UserError(f"{name} is neither a folder nor a Hub id such as openai-community/gpt2.")
    return _download(name)


def _result_of(run: RunFolder) -> Path:
    """The checkpoint that a run's folder stands for."""
    report, newest = run.report(), run.checkpoints()[0]
    if report and report.diverged_at:
        if not (good := run.checkpoints(before=report.diverged_at)):
            raise UserError(
                f"{run.path} diverged at step {report.diverged_at:,}, and has no checkpoint from "
                f"before that. To use a later one all the same, name its folder: {newest}."
            )
        say(f"{run.path} diverged at step {report.diverged_at:,}, so this is its {good[0].name}")
        return good[0]
    if report and report.status == "completed" and newest in run.checkpoints(before=report.steps):
        raise UserError(
            f"{run.path} has lost its final weights, of step {report.steps:,}. Run its train "
            f"command again to redo the missing steps, or name an earlier folder, such as {newest}."
        )
    return newest


def _download(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(repo, allow_patterns=list(patterns)))

    try:
        folder = fetch(*CONFIG_FILES, *TOKENIZER_FILES, WEIGHTS_FILE, "model-*-of-*.safetensors")
        return folder if any(folder.glob("model*.safetensors")) else fetch(*PICKLED_FILES)
    except Exception as error:  # the client passes on whatever its HTTP library raises
        raise UserError(
            f"{repo} is not a folder, and fetching it from the Hub failed ({hub_reason(error)}). "
            "Check the name, the network and, for a private model, `hf auth login`."
        ) from error
