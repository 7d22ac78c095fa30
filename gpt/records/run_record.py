"""The inputs that decide a run's result, and how those of two runs differ."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from gpt.config import Config
from gpt.hub_client import HUB_ID
from gpt.records.identity import CodeChange, CodeRecord
from gpt.records.lineage import Start
from gpt.records.local_paths import LOCAL_PATH
from gpt.records.older_formats import UNRECORDED_PRECISION

# Published records have these in place of paths on the user's machine.
LOCAL_DATASET = "a-local-dataset"
LOCAL_MODEL = "a-local-model"


class RunRecord(BaseModel):
    """A run's config, data, code and starting weights, as checkpoints and reports store them."""

    config: Config
    fingerprints: dict[str, str]
    """A hash of a sample of each token file."""
    checksums: dict[str, str] = {}
    """A hash of all the tokens of each token file."""
    test_checksums: dict[str, str] = {}
    """The same for the validation file of each of `data.test_sets`."""
    hub_datasets: list[str] = []
    """The public Hub datasets that tokens were downloaded from."""
    code: CodeRecord | None = None
    code_changes: list[CodeChange] = []
    fixed_microbatch: int | None = None
    """The sequences in a microbatch, if a part's added loss makes the result depend on that."""
    start: Start | None = None
    precision: str = UNRECORDED_PRECISION
    """The precision of the training steps, which is never `auto`."""

    @property
    def tokens_before(self) -> int:
        """How many tokens the model had seen before this run's first step, as far as is known."""
        return self.start.tokens_before if self.start else 0

    @property
    def origin(self) -> str | None:
        """The run's parent, in words."""
        parent = self.config.train.parent
        if not parent:
            return None
        if not self.start:
            return Path(parent).name
        name = self.start.name or (parent if HUB_ID.fullmatch(parent) else Path(parent).name)
        words = f"branched from {name}" if self.start.is_branch else f"from the weights of {name}"
        if self.start.step is not None:
            words += f" at step {self.start.step:,}"
        if self.start.tokens:
            at_least = "" if self.start.are_all_known else "at least "
            words += f", after {at_least}{self.start.tokens:,} tokens"
        return words

    @property
    def code_history(self) -> str | None:
        """The code changes that the user accepted during the run, in words."""
        if not self.code_changes:
            return None
        changes = "; ".join(map(str, self.code_changes))
        return f"{changes}. No single version of the code gives this result"

    def has_tokens(self, name: str, fingerprint: str | None, checksum: str | None) -> bool:
        """Whether the run's `train` or `validation` file has these hashes, where they are known."""
        own = self.checksums.get(name)
        is_edited = own and checksum and own != checksum
        return self.fingerprints.get(name) == fingerprint and not is_edited

    def has_same_tokens(self, name: str, other: "RunRecord") -> bool:
        return self.has_tokens(name, other.fingerprints.get(name), other.checksums.get(name))

    def changes_from(self, earlier: "RunRecord") -> list[str]:
        """Each difference from `earlier` that changes the result, in words. Code is left out."""
        changes = list(self._setting_changes(earlier))
        if self.start and earlier.start and self.start.sha256 != earlier.start.sha256:
            source = earlier.start.checkpoint_in(earlier.config.train.parent or "")
            changes.append(
                f"{self.config.train.parent} has other weights than the run began from, so use "
                f"the original ones instead: they were in {source}"
            )
        before, after = earlier.fixed_microbatch, self.fixed_microbatch
        if before and after and before != after:
            changes.append(
                f"a part's added loss depends on the microbatch, which had {before} sequences and "
                f"now has {after}, from train.microbatch_size and the number of ranks"
            )
        return [*changes, *self._data_changes(earlier)]

    def _setting_changes(self, earlier: "RunRecord") -> Iterator[str]:
        for key, (before, after) in earlier.config.differences(self.config).items():
            if self.code and earlier.code:
                # A part's option counts by its value, whether the config or a default gave it.
                old, new = earlier.code.options, self.code.options
                is_same = key not in old or key not in new or old[key] == new[key]
                if key in old | new and is_same:
                    continue
            if (key, before, after) == ("train.precision", "auto", earlier.precision):
                continue  # it only spells out what `auto` chose
            if key in ("train.init_from", "train.branch_from") and self.start and earlier.start:
                continue  # parents are compared by their weights, and not by their names
            if after and (before == LOCAL_MODEL or LOCAL_PATH in str(before)):
                continue  # the user has filled in a path that was hidden for publishing
            yield f"{key} was {before} and is now {after}"

    def _data_changes(self, earlier: "RunRecord") -> Iterator[str]:
        before, after = _dataset_fractions(earlier.config), _dataset_fractions(self.config)
        if before != after:
            yield f"the shares in data.dataset were {before} and are now {after}"
        for name in self.fingerprints:
            if not self.has_same_tokens(name, earlier):
                split, _, dataset = name.partition(" ")
                where = f" in dataset {dataset}" if dataset else ""
                yield f"the fingerprint of {split}.safetensors{where} has changed"
        for name, checksum in self.test_checksums.items():
            if earlier.test_checksums.get(name, checksum) != checksum:
                yield f"the tokens of the test set {name} have changed"


def _dataset_fractions(config: Config) -> str:
    weights = config.data.weights.values()
    return " : ".join(f"{weight / sum(weights):.9g}" for weight in weights)
