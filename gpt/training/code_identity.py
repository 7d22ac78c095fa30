"""Record a run's code, and tell how the code as it is now differs from what a run has kept."""

import difflib
import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpt
from gpt.config import Config
from gpt.config.choice import PART_KEYS
from gpt.config.loading import part_key
from gpt.errors import UserError
from gpt.model.outputs import computes
from gpt.model.registry import factory_of, instantiate
from gpt.model.weights import assemble, read_header, read_tensors
from gpt.parts.checks.traits import depends_on_microbatch
from gpt.parts.code import Code, read_code
from gpt.parts.definitions import Definitions, digest, reachable_definitions
from gpt.parts.inputs import files_read, has_read_files, input_checksum, input_checksums
from gpt.parts.options import defaults_of
from gpt.parts.provenance import PACKAGE, checkout, unzipped_package, zipped_package
from gpt.records.checkpoint import WEIGHTS_FILE, damage
from gpt.records.code_folder import CODE_FOLDER, DIFF_FILE, PACKAGE_FILE, Snapshot
from gpt.records.identity import CodeRecord
from gpt.records.local_paths import LOCAL_PATH
from gpt.records.run_record import RunRecord
from gpt.training.spec import RunSpec, own_kinds

LONGEST_DIFF = 60  # lines, in a message


@dataclass(frozen=True)
class CodeDifference:
    names: list[str]
    """Of the files and variables that differ."""
    diff: str

    @property
    def key(self) -> str:
        return hashlib.sha256(self.diff.encode()).hexdigest()[:16]

    def __str__(self) -> str:
        lines = self.diff.splitlines()
        more = [f"… and {len(lines) - LONGEST_DIFF:,} more lines"] if lines[LONGEST_DIFF:] else []
        return "\n".join([*lines[:LONGEST_DIFF], *more])


OTHER_LOGITS = CodeDifference(
    ["gptlab or a library"],
    "The saved weights no longer give the logits that they gave when they were saved.",
)


def describe_code(spec: RunSpec, commit: str | None) -> CodeRecord:
    config, code = spec.config, spec.code
    options: dict[str, Any] = {}
    for kind, choice in config.choices.items():
        options |= defaults_of(kind, choice, factory_of(kind, choice))
    options |= {k: v for k, v in config.fixed_settings().items() if part_key(k) not in (None, k)}
    has_own_loss = "loss" in own_kinds(config)
    own_loss = instantiate("loss", config.train.loss, config.train) if has_own_loss else None
    is_microbatch_fixed = depends_on_microbatch(config.model, own_loss)
    definitions = definitions_of(config, code)
    return CodeRecord(
        version=gpt.__version__,
        commit=commit,
        files=code.checksums,
        own_digest=digest(definitions.own),
        package_digest=digest(definitions.package),
        inputs=input_checksums(code, definitions, _option_words(config)),
        own_kinds=own_kinds(config),
        options=options,
        depends_on_microbatch=is_microbatch_fixed,
    )


def late_inputs(spec: RunSpec, known: Collection[str]) -> dict[str, str]:
    """The checksums of the files that the user's code has read, and that are not yet `known`."""
    if not has_read_files(spec.code):
        return {}
    paths = map(str, files_read(spec.code, definitions_of(spec.config, spec.code)))
    return {path: input_checksum(path) for path in paths if path not in known}


def take_snapshot(code: Code) -> Snapshot:
    commit, diff = checkout()
    kept = code.files | {PACKAGE_FILE: zipped_package()}
    if diff:
        kept[DIFF_FILE] = diff
    return Snapshot(kept, gpt.__version__, commit)


def definitions_of(config: Config, code: Code) -> Definitions:
    return _definitions(config, own_kinds(config), code, PACKAGE, PART_KEYS)


def source_difference(
    earlier: RunRecord,
    home: Path,
    now: RunRecord,
    code: Code,
    kinds: Collection[str] = PART_KEYS,
) -> CodeDifference | None:
    """`home` is the run folder or the checkpoint of `earlier`, and `code` is that of `now`.

    Only parts of these `kinds` count. Equal digests settle it. Otherwise the kept source is read
    again, because a digest can also change with the version of Python.
    """
    old, new = earlier.code, now.code
    if not old or not new:
        return None
    diffs = dict(_changed_inputs(old.inputs, new.inputs))
    has_same_files = old.files == new.files and old.own_kinds == new.own_kinds
    has_own_changes = old.own_digest != new.own_digest and not has_same_files
    has_package_changes = old.version == new.version and old.package_digest != new.package_digest
    if has_own_changes or has_package_changes:
        kept_code = _kept_code(earlier, home)
        kept_package = unzipped_package(home / CODE_FOLDER / PACKAGE_FILE)
        before = _definitions(
            earlier.config, old.own_kinds, kept_code or code, kept_package or PACKAGE, kinds
        )
        after = _definitions(now.config, new.own_kinds, code, PACKAGE, kinds)
        # Without the source, only the digest of a run with the earlier one's parts can tell.
        alike = _definitions(earlier.config, old.own_kinds, code, PACKAGE, PART_KEYS)
        if has_own_changes and kept_code:
            diffs |= _diffs(before.own, after.own)
        elif has_own_changes and old.own_digest != digest(alike.own):
            diffs |= _without_a_diff(", ".join(old.files | new.files), alike.own)
        if has_package_changes and kept_package:
            diffs |= _diffs(before.package, after.package)
        elif has_package_changes and old.package_digest != digest(alike.package):
            diffs |= _without_a_diff("gptlab", alike.package)
    return CodeDifference(list(diffs), "\n".join(diffs.values())) if diffs else None


def logits_difference(checkpoint: Path, config: Config) -> CodeDifference | None:
    """For what the source does not show: another version of gptlab, or of a library."""
    path = checkpoint / WEIGHTS_FILE
    header = None if damage(checkpoint, (WEIGHTS_FILE,)) else read_header(path)
    if not header or not header.outputs:
        return None
    try:
        model = assemble(config.model, header.seed, dict(read_tensors(path)), checkpoint)
    except UserError:  # the weights no longer fit
        return OTHER_LOGITS
    return None if computes(model, header.outputs) else OTHER_LOGITS


def _definitions(
    config: Config,
    own: Collection[str],
    code: Code,
    package: Mapping[str, bytes],
    kinds: Collection[str],
) -> Definitions:
    parts = {(kind, str(choice)) for kind, choice in config.choices.items() if kind in kinds}
    own_parts = {(kind, name) for kind, name in parts if kind in own}
    return reachable_definitions(code, package, own_parts, parts - own_parts, _option_words(config))


def _option_words(config: Config) -> set[str]:
    def words(value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            value = list(value.values())
        if isinstance(value, list | tuple):
            yield from (word for item in value for word in words(item))
        elif isinstance(value, str | Path):
            yield str(value)

    return set(words([choice.options for choice in config.choices.values()]))


def _kept_code(earlier: RunRecord, home: Path) -> Code | None:
    """None if the copy is missing or has been edited. It is read, and not run."""
    paths = [home / CODE_FOLDER / Path(name).name for name in earlier.config.imports]
    try:
        code = read_code(paths, home)
    except UserError:
        return None
    return code if earlier.code and code.checksums == earlier.code.files else None


def _diffs(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    if digest(before) == digest(after):
        return {}
    diffs = {}
    for file in {**before, **after}:
        old, new = before.get(file, "").splitlines(), after.get(file, "").splitlines()
        lines = difflib.unified_diff(old, new, f"{file}, then", f"{file}, now", n=2, lineterm="")
        if old != new:
            diffs[file] = "\n".join(lines)
    return diffs


def _without_a_diff(name: str, texts: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{name} has changed (to {digest(texts)}), and the run has no copy to compare."}


def _changed_inputs(
    before: Mapping[str, str], after: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """A file may have moved with its project, or be one that is read only late in a run."""
    by_file_name = {Path(name).name: checksum for name, checksum in after.items()}
    for name, checksum in before.items():
        if name.startswith(LOCAL_PATH):  # an upload names no file or variable
            if checksum not in after.values():
                yield "an input", f"The code no longer reads the input with SHA-256 {checksum}."
            continue
        found = after.get(name) or by_file_name.get(Path(name).name) or input_checksum(name)
        if found != checksum:
            change = "is missing" if found == "missing" else f"has changed (to {found[:12]})"
            yield Path(name).name, f"{name}, which the code reads, {change}."
