"""What has been measured of a model since it was trained, kept for reports and cards.

A finished run's scores are in its report. This machine's cache has those of any model, under a
checksum of its weights, config and code.
"""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from gpt import files
from gpt.console import say
from gpt.errors import UserError
from gpt.inference.loading import LoadedModel
from gpt.model.weights import checksum
from gpt.records import markdown
from gpt.records.report import FORMAT_VERSION, LAST_LINE
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.records.scores import Score, merged


class Measurements(BaseModel):
    scores: list[Score] = []
    losses: dict[str, float] = {}
    """By `test_key`."""


def test_key(run: RunRecord, start: int, tokens: int, precision: str) -> str:
    """Identifies a test: a slice of the run's validation file, a context length and a precision."""
    file = run.checksums.get("validation") or run.fingerprints["validation"]
    return f"{file} {start} {tokens} {run.config.model.context_length} {precision}"


class MeasurementCache:
    """A model's entry in this machine's cache. Finding it takes one pass over the weights."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.folder = files.cache_folder() / "measurements"

    @cached_property
    def path(self) -> Path:
        model, code = self.loaded.model, self.loaded.code
        parts = checksum(model.state_dict()), model.config.model_dump_json(), code.checksums
        key = hashlib.sha256(repr((*parts, self.loaded.added_tokens)).encode()).hexdigest()
        return self.folder / key

    def read(self) -> Measurements:
        if self.folder.exists():  # without a cache, there is no need to compute the checksum
            with suppress(ValueError):
                return Measurements.model_validate(files.peek_json(self.path))
        return Measurements()

    def add(self, new: Measurements) -> None:
        old = self.read()
        both = Measurements(scores=merged(old.scores, new.scores), losses=old.losses | new.losses)
        with suppress(UserError, OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_whole(self.path, both.model_dump_json())

    def known_scores(self) -> list[Score]:
        report = self.loaded.report()
        return merged(report.benchmarks if report else [], self.read().scores)


def remember_scores(loaded: LoadedModel, scores: list[Score]) -> None:
    MeasurementCache(loaded).add(Measurements(scores=scores))
    report = loaded.report()
    if report and report.status == "completed":
        try:
            _add_to_report(RunFolder(loaded.folder.resolve().parents[1]), scores)
        except UserError as error:
            say(f"The run's report lacks these scores. {error}")


def _add_to_report(run: RunFolder, scores: list[Score]) -> None:
    with files.lock(run.lock_file, if_taken="It is training. Score it again once it has ended."):
        report = run.report()
        if not report:
            return
        report.benchmarks = merged(report.benchmarks, scores)
        report.format = FORMAT_VERSION
        files.write_whole(run.report_file, report.model_dump_json(indent=2) + "\n")
        page = markdown.read_if_ours(run.page_file, LAST_LINE)
        if not page:
            raise UserError(f"{run.page_file} is edited or gone, so only report.json has them.")
        run.write_page(report, markdown.pictures(page))
