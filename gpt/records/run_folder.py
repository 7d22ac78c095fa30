"""The layout of a run folder, and reading and writing its records."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel

from gpt import files
from gpt.config import Config
from gpt.errors import UserError, check_format
from gpt.records import report as reports
from gpt.records.metrics import StepMetrics, read_metrics, to_lines
from gpt.records.report import RunReport

CONFIG_HEADER = "# Every setting of this run, resolved by gptlab.\n"

Record = TypeVar("Record", bound=BaseModel)


def read_record(path: Path, kind: type[Record], supported_format: int) -> Record:
    """Raises ValueError for a damaged record, and UserError for one from a later release."""
    values = json.loads(path.read_bytes())
    if isinstance(values, dict) and isinstance(values.get("format"), int):
        check_format(path, values["format"], supported_format)
    return kind.model_validate(values)


def config_text(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report_file(self) -> Path:
        return self.path / "report.json"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def checkpoints_folder(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints_folder / f"step-{step:08}"

    def checkpoints(self) -> list[Path]:
        """Newest first. The links are never relied on, as a copy may have dropped them."""
        paths = self.checkpoints_folder.glob("step-*")
        found = (path for path in paths if re.fullmatch(r"step-\d+", path.name))
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)

    def report(self) -> RunReport | None:
        if not self.report_file.exists():
            return None
        try:
            return read_record(self.report_file, RunReport, reports.FORMAT_VERSION)
        except ValueError as error:
            raise UserError(
                f"{self.report_file} is damaged or not gptlab's. Move it away and train again, "
                "which writes it anew from the last checkpoint, or choose another --run-dir."
            ) from error

    def metrics(self) -> list[StepMetrics]:
        return read_metrics(self.metrics_file)

    def check_is_ours(self) -> None:
        """Refuse a folder in which we would write over somebody's own files."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give --run-dir a folder.")
        config = self.config_file.read_bytes() if self.config_file.is_file() else b""
        if config.startswith(CONFIG_HEADER.strip().encode()) or self.checkpoints():
            return
        names = ("config.yaml", "metrics.jsonl", "report.*", "*.png", "checkpoints/*")
        if theirs := next((path for name in names for path in self.path.glob(name)), None):
            raise UserError(f"{theirs} is not from a gptlab run. Choose another --run-dir.")

    def begin(self, config: Config, history: list[StepMetrics]) -> None:
        """Set the records back to where training starts or continues."""
        files.write_whole(self.config_file, CONFIG_HEADER + config_text(config))
        files.write_whole(self.metrics_file, to_lines(history))
        for stale in (self.report_file, self.path / "report.md"):
            stale.unlink(missing_ok=True)

    def log(self, steps: list[StepMetrics]) -> None:
        with files.writing(self.metrics_file), self.metrics_file.open("a") as file:
            file.write(to_lines(steps))

    def finish(self, report: RunReport, history: list[StepMetrics]) -> None:
        """report.json comes last, so a run that has one has everything."""
        from gpt.records.charts import draw_run

        files.sync(self.metrics_file)
        charts = draw_run(self.path, history, report.diverged_at) if history else {}
        files.write_whole(self.path / "report.md", report.to_markdown(charts))
        files.write_whole(self.report_file, report.model_dump_json(indent=2) + "\n")
