"""Load a model with its own copy of the user's parts, and check that it gives the saved logits."""

import math
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from gpt.config.choice import NETWORK_KINDS
from gpt.console import say
from gpt.data.tokenizer import Tokenizer, load_tokenizer
from gpt.errors import UserError
from gpt.files import check_name
from gpt.hub_client import hub_reason, is_hub_id
from gpt.inference.added_files import ADDED_FILES, read_added_tokens
from gpt.inference.added_tokens import AddedTokens, extended
from gpt.inference.book import latest_checkpoint
from gpt.inference.foreign import (
    CONFIG_FILES,
    PICKLED_FILES,
    TOKENIZER_FILES,
    exported_run,
    read_foreign,
    was_trained_on,
)
from gpt.model.outputs import computes
from gpt.model.transformer import GPT
from gpt.model.weights import assemble, read_header, read_tensors
from gpt.parts.binding import bind, shipped_parts
from gpt.parts.code import Code, read_code
from gpt.parts.extract import PARTS_FILE
from gpt.parts.importer import run_code
from gpt.parts.inputs import input_checksum
from gpt.parts.provenance import PACKAGE, unzipped_package
from gpt.parts.trust import check_trusted
from gpt.records.checkpoint import (
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    damage,
    manifests,
    read_manifest,
)
from gpt.records.code_folder import CODE_FOLDER, PACKAGE_FILE
from gpt.records.divergence import blown_up_since
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import LOCAL_MODEL, RunRecord


@dataclass(frozen=True)
class LoadedModel:
    model: GPT
    tokenizer: str
    folder: Path
    manifest: Manifest | None = None
    """Only a gptlab checkpoint has one."""
    code: Code = field(default_factory=Code)
    """The files that define its parts, where those are the user's."""
    exported_run: Manifest | None = None
    """An export's record of its run. None once the export has been fine-tuned."""
    added_tokens: AddedTokens = field(default_factory=dict)

    @property
    def run(self) -> Manifest | None:
        return self.manifest or self.exported_run

    @property
    def planned_steps(self) -> int | None:
        if self.run is None:
            return None
        config = self.run.config
        tokens_per_step = config.train.batch_size * config.model.context_length
        return math.ceil(int(config.train.tokens) / tokens_per_step)

    def text_tokenizer(self) -> Tokenizer:
        return extended(load_tokenizer(self.tokenizer), self.added_tokens)

    def run_report(self) -> RunReport | None:
        """The run's latest report, if this checkpoint is still in its run's folder."""
        home = self.folder.resolve().parent
        if not self.manifest or home.name != "checkpoints":
            return None
        report = RunFolder(home.parent).latest_report()
        return report if report and not report.changes_from(self.manifest) else None

    def report(self) -> RunReport | None:
        """The report of the run, if it has ended and these are the weights that it is about."""
        report = self.run_report()
        if not report or not self.manifest or report.status in ("running", "cut off"):
            return None
        return report if report.steps == self.manifest.step else None


def load_model(name: str | Path, *, trust_code: bool = False) -> LoadedModel:
    """A run folder, a checkpoint folder, an export, a GPT-2 or book-layout folder, or a Hub id."""
    folder = locate(str(name))
    manifest = None
    if (folder / MANIFEST_FILE).exists():
        problem = damage(folder, (WEIGHTS_FILE,))
        if problem:
            raise UserError(
                f"{folder} is damaged: {problem}. Run its train command again to redo the missing "
                "steps, or name an earlier checkpoint's folder."
            )
        manifest = read_manifest(folder)

    path = folder / WEIGHTS_FILE
    header = read_header(path) if path.is_file() else None
    if header:
        weights = dict(read_tensors(path))
        kinds = manifest.code.own_kinds if manifest and manifest.code else []
        has_parts = any(kind in NETWORK_KINDS for kind in kinds)
        code = checkpoint_code(folder, manifest) if manifest and has_parts else Code()
    else:
        header, weights, has_parts = read_foreign(folder, name)
        code = read_code([folder / PARTS_FILE], name) if has_parts else Code()
    if not trust_code:
        check_trusted(code, name)

    # The model's own parts, and then the shipped ones, win over a notebook's of the same name.
    config = bind(header.model, NETWORK_KINDS, shipped_parts() | run_code(code), lambda key: name)
    model = assemble(config, header.seed, weights, name)
    is_changed = was_trained_on(folder)
    if not is_changed and not computes(model, header.outputs):
        raise _changed_code_error(name, folder, manifest, code)
    if manifest:
        added = manifest.start.added_tokens if manifest.start else {}
        return LoadedModel(model, header.tokenizer, folder, manifest, code, added_tokens=added)
    added = read_added_tokens(folder, header.tokenizer, config)
    run = None if is_changed else exported_run(folder)
    return LoadedModel(model, header.tokenizer, folder, None, code, run, added)


def checkpoint_code(folder: Path, manifest: Manifest) -> Code:
    """Read a checkpoint's copy of the user's files, without running them."""
    paths = [folder / CODE_FOLDER / Path(name).name for name in manifest.config.imports]
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is missing. Copy it from the run's {CODE_FOLDER} folder.")
    return read_code(paths, folder)


def _changed_code_error(
    name: object, folder: Path, manifest: Manifest | None, code: Code
) -> UserError:
    files = []
    remedy = "Use the code that it was trained with."
    if manifest and manifest.code:
        record = manifest.code
        kept = unzipped_package(folder / CODE_FOLDER / PACKAGE_FILE) or {}
        files = [f for f in kept if f.startswith("gpt/model/") and kept[f] != PACKAGE.get(f)]
        files += [
            code.origins[f] for f, sha in code.checksums.items() if record.files.get(f) != sha
        ]
        files += [path for path, sha in record.inputs.items() if input_checksum(path) != sha]
        commit = f" at commit {record.commit[:12]}" if record.commit else ""
        remedy = f"It was trained by gptlab {record.version}{commit}. Change that back. "
        remedy += own_code_advice(folder, manifest, Path("datasets"))
    cause = ", ".join(files) or "gptlab's code, or to something that its parts import or refer to"
    return UserError(
        f"{name} no longer computes what it did when it was saved, after a change to {cause}. "
        + remedy
    )


def own_code_advice(home: Path, run: RunRecord, datasets: Path) -> str:
    """How to evaluate a run or a checkpoint with the source of gptlab that it has kept, if any."""
    package = home / CODE_FOLDER / PACKAGE_FILE
    if not package.is_file():
        return ""
    dataset = datasets / next(iter(run.config.data.weights))
    # -P keeps a checkout in the working folder from being imported instead.
    words = [sys.executable, "-P", "-m", "gpt", "eval", str(home), str(dataset)]
    test = run.config.data.test
    if test:
        words += [f"--start={test.start}", f"--tokens={test.tokens}"]
    return (
        "If you trust the run, this evaluates it with its own copy of gptlab:\n"
        f"PYTHONPATH={shlex.quote(str(package))} {shlex.join(words)}"
    )


def locate(name: str) -> Path:
    """The folder that holds a model's weights. A Hub id is downloaded."""
    path = Path(name)
    check_name(path)
    if path.is_file():
        if path.name not in (WEIGHTS_FILE, *PICKLED_FILES):
            raise UserError(f"{name} is a file. Name the folder that holds the model.")
        return path.parent
    if path.is_dir():
        run = RunFolder(path)
        if run.checkpoints():
            return _default_checkpoint(run)
        if run.metrics_file.exists() and run.config_file.exists():
            raise UserError(f"The run in {name} has no checkpoint. Train it further first.")
        return latest_checkpoint(path) or path
    if path.parent.name == "checkpoints" and path.parent.is_dir():
        run = RunFolder(path.parents[1])
        example = next(iter(run.checkpoints()), run.checkpoint(1))
        raise UserError(
            f"{name} is missing. The run has checkpoints of these steps: {run.listed_steps()}. "
            f"Name one, as in {example}. train.keep_steps keeps others from being pruned."
        )
    if name == LOCAL_MODEL:
        raise UserError(
            "This config was published without the name of its parent. Name that model with --set "
            "train.init_from=MODEL, or for a branch train.branch_from."
        )
    if not is_hub_id(name):
        raise UserError(f"{name} is neither a folder nor a Hub id such as openai-community/gpt2.")
    return _download(name)


def _default_checkpoint(run: RunFolder) -> Path:
    """The run's latest checkpoint or, if it diverged, the last one from before that."""
    report = run.report()
    newest = run.checkpoints()[0]
    if report and report.status == "completed":
        if newest in run.checkpoints(before=report.steps):
            raise UserError(
                f"{run.path} has lost its final weights, of step {report.steps:,}. Run its train "
                "command again to redo the missing steps, or name an earlier folder, such as "
                f"{newest}."
            )
        return newest
    diverged_at = (report.diverged_at if report else None) or _divergence_in_metrics(run)
    if not diverged_at:
        return newest
    good = run.checkpoints(before=diverged_at)
    if not good:
        raise UserError(
            f"{run.path} diverged at step {diverged_at:,}, and has no checkpoint from before that. "
            f"To use a later one all the same, name its folder: {newest}."
        )
    say(f"{run.path} diverged at step {diverged_at:,}, so this is its {good[0].name}")
    return good[0]


def _divergence_in_metrics(run: RunFolder) -> int | None:
    """The step at which the loss blew up, for a run whose report does not say so yet."""
    history = run.metrics()
    since = None
    for _, manifest in manifests(run):
        since = since or blown_up_since(history, manifest.config)
        if since and manifest.step >= since:
            continue
        # It may have been saved in a spike from which the run recovered later.
        spike = blown_up_since(history[: manifest.step], manifest.config)
        if not spike:
            break
        since = spike
    return since


def _download(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(repo, allow_patterns=list(patterns)))

    weights = (WEIGHTS_FILE, "model-*-of-*.safetensors")
    try:
        folder = fetch(*CONFIG_FILES, *TOKENIZER_FILES, *ADDED_FILES, *weights, PARTS_FILE)
        return folder if any(folder.glob("model*.safetensors")) else fetch(*PICKLED_FILES)
    except Exception as error:  # the client passes on whatever its HTTP library raises
        raise UserError(
            f"{repo} is not a folder, and fetching it from the Hub failed ({hub_reason(error)}). "
            "Check the name, the network and, for a private model, `hf auth login`."
        ) from error
