"""What a run is a function of, and what makes another run another experiment."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from gpt.config import Config
from gpt.hub_client import HUB_ID
from gpt.records.identity import CodeChange, CodeRecord
from gpt.records.lineage import Start
from gpt.records.local_paths import LOCAL_PATH

# What stands in published records for a path on the user's machine.
LOCAL_DATASET, LOCAL_MODEL = "a-local-dataset", "a-local-model"


class RunRecord(BaseModel):
    """Everything that a run's result is a function of."""

    config: Config
    fingerprints: dict[str, str]
    """Of a sample of each token file."""
    checksums: dict[str, str] = {}
    """Of all its tokens. Format 1 has none."""
    test_checksums: dict[str, str] = {}
    """Of the validation file of each of `data.test_sets`."""
    hub_datasets: list[str] = []
    """The public Hub datasets that tokens were downloaded from."""
    code: CodeRecord | None = None
    """Format 1 has none."""
    code_changes: list[CodeChange] = []
    """Those that were accepted on the way."""
    fixed_microbatch: int | None = None
    """The sequences in a microbatch, if a part's added loss makes the result depend on that."""
    start: Start | None = None
    """Format 1 has none."""
    precision: str = "fp32"
    """What its steps are computed in. Checkpoints before format 3 do not say, but on a CPU their
    `auto` always meant fp32."""

    @property
    def tokens_before(self) -> int:
        """That the model was trained on before its run's first step, as far as is known."""
        return self.start.tokens_before if self.start else 0

    @property
    def origin(self) -> str | None:
        """Its parent, in words."""
        if not (name := self.config.train.parent) or not (start := self.start):
            return name and Path(name).name
        name = start.name or (name if HUB_ID.fullmatch(name) else Path(name).name)
        words = f"branched from {name}" if start.is_branch else f"from the weights of {name}"
        words += "" if start.step is None else f" at step {start.step:,}"
        least = "" if start.are_all_known else "at least "
        return words + (f", after {least}{start.tokens:,} tokens" if start.tokens else "")

    @property
    def code_history(self) -> str | None:
        """Its accepted changes of code, in words."""
        if not self.code_changes:
            return None
        changes = "; ".join(map(str, self.code_changes))
        return f"{changes}. No single version of the code gives this result"

    def has_tokens(self, name: str, fingerprint: str | None, checksum: str | None) -> bool:
        """Whether its `train` or its `validation` file is that one, as far as can be told."""
        own = self.checksums.get(name)
        is_edited = own and checksum and own != checksum
        return self.fingerprints.get(name) == fingerprint and not is_edited

    def shares_tokens(self, name: str, other: "RunRecord") -> bool:
        return self.has_tokens(name, other.fingerprints.get(name), other.checksums.get(name))

    def changes_from(self, earlier: "RunRecord") -> list[str]:
        """What makes this another experiment, apart from its code."""
        settings = earlier.config.differences(self.config)
        if self.code and earlier.code:
            # An option counts by its value, whether that is in the config or is its default.
            old, new = earlier.code.options, self.code.options
            settings = {
                key: pair
                for key, pair in settings.items()
                if key not in old | new or (key in old and key in new and old[key] != new[key])
            }
        if settings.get("train.precision") == ("auto", earlier.precision):
            del settings["train.precision"]  # it only spells out what `auto` chose
        if self.start and earlier.start:  # they count by their values, whatever their name
            settings.pop("train.init_from", None)
            settings.pop("train.branch_from", None)
        changes = [
            f"{key} was {before} and is now {after}"
            for key, (before, after) in settings.items()
            if not ((before == LOCAL_MODEL or LOCAL_PATH in str(before)) and after)
        ]
        if self.start and earlier.start and self.start.sha256 != earlier.start.sha256:
            source = earlier.start.checkpoint_in(earlier.config.train.parent or "")
            changes.append(
                f"{self.config.train.parent} has other weights than the run began from, so name "
                f"those in its place: they were in {source}"
            )
        sizes = earlier.fixed_microbatch, self.fixed_microbatch
        if all(sizes) and sizes[0] != sizes[1]:
            changes.append(
                "a part's added loss depends on the microbatch, which had {} sequences and now has "
                "{}, from train.microbatch_size and the number of ranks".format(*sizes)
            )
        return [*changes, *self._data_changes_from(earlier)]

    def _data_changes_from(self, earlier: "RunRecord") -> Iterator[str]:
        if (before := _shares(earlier.config)) != (after := _shares(self.config)):
            yield f"the shares in data.dataset were {before} and are now {after}"
        for name in self.fingerprints:
            if not self.shares_tokens(name, earlier):
                side, _, place = name.partition(" ")
                where = f" in dataset {place}" if place else ""
                yield f"the fingerprint of {side}.safetensors{where} has changed"
        for name, checksum in self.test_checksums.items():
            if earlier.test_checksums.get(name, checksum) != checksum:
                yield f"the tokens of the test set {name} have changed"


def _shares(config: Config) -> str:
    weights = config.data.weights.values()
    return " : ".join(f"{weight / sum(weights):.9g}" for weight in weights)
