"""A run's dataset: fetch it if need be, open it, and refuse it if it cannot serve the config."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpt import files
from gpt.config import Config, Slice
from gpt.data.builtin import BUILTIN_DATASETS, prepare_builtin
from gpt.data.checksums import full_checksum
from gpt.data.download import download, public_origin, remove_partials
from gpt.data.prepare import FORMAT_VERSION, RECORD_FILE, TRAIN_FILE, VALIDATION_FILE
from gpt.data.token_file import TokenFile
from gpt.errors import UserError, check_format
from gpt.hub_client import HUB_ID

DEFAULT_VALIDATION_TOKENS = 1_000_000
DEFAULT_TEST_TOKENS = 19_660_800


@dataclass(frozen=True)
class TokenData:
    train: TokenFile
    held_out: TokenFile
    validation: Slice
    test: Slice
    fingerprints: dict[str, str]
    checksums: dict[str, str]
    hub_dataset: str | None


def open_dataset(config: Config, datasets: Path, tokens_needed: int) -> TokenData:
    folder = fetch(config.data.dataset, datasets)
    tokenizer, length = config.data.tokenizer, config.model.context_length
    train = open_tokens(folder / TRAIN_FILE, tokenizer, config.model.vocab_size)
    held_out = open_tokens(folder / VALIDATION_FILE, tokenizer, config.model.vocab_size)
    fingerprints = {"train": train.fingerprint(), "validation": held_out.fingerprint()}
    _check_budget(train, config, tokens_needed)

    validation = config.data.validation or default_validation(held_out)
    test = config.data.test or default_test(held_out)
    check_slice(held_out, validation, length, "data.validation")
    check_slice(held_out, test, length, "data.test")
    if validation.start < test.stop and test.start < validation.stop:
        raise UserError(
            f"data.validation (tokens {validation.start:,} to {validation.stop:,}) and data.test "
            f"({test.start:,} to {test.stop:,}) overlap in {held_out.path}. Move or shorten one."
        )

    checksums = {"train": full_checksum(train), "validation": full_checksum(held_out)}
    origin = public_origin(folder)
    return TokenData(train, held_out, validation, test, fingerprints, checksums, origin)


def check_held_out(data: TokenData) -> None:
    """For a new run. One that has begun is let finish."""
    if data.checksums["train"] == data.checksums["validation"]:
        raise UserError(
            f"{data.train.path} and {data.held_out.path} hold the same tokens, so the test loss "
            "would be of text that was trained on. Hold some out, as `gptlab prepare` does."
        )


def find_dataset(datasets: Path, fingerprints: dict[str, str]) -> str | None:
    """The name of a dataset in `datasets` that has these tokens."""
    for path in sorted([*datasets.glob(f"*/{TRAIN_FILE}"), *datasets.glob(f"*/*/{TRAIN_FILE}")]):
        pair = {"train": path, "validation": path.with_name(VALIDATION_FILE)}
        with suppress(UserError, OSError):
            if {k: TokenFile.open(p, 2**16).fingerprint() for k, p in pair.items()} == fingerprints:
                return str(path.parent.relative_to(datasets))
    return None


def open_tokens(path: Path, tokenizer: str, vocab_size: int) -> TokenFile:
    """Open a token file, unless the record beside it names another tokenizer."""
    if (record := path.with_name(RECORD_FILE)).is_file():
        try:
            values = files.parse_json(record.read_bytes())
            check_format(record, values.get("format", 1), FORMAT_VERSION)
            made_by = values["tokenizer"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{record} is damaged. Delete it, or prepare the data again."
            ) from error
        if made_by != tokenizer:
            raise UserError(
                f"{path} was made by the {made_by} tokenizer, but the model's is {tokenizer}. Set "
                f"data.tokenizer to {made_by}, or prepare the text with --tokenizer {tokenizer}."
            )
    return TokenFile.open(path, vocab_size)


def default_validation(file: TokenFile) -> Slice:
    return Slice(start=0, tokens=max(1, min(DEFAULT_VALIDATION_TOKENS, len(file) // 2)))


def default_test(file: TokenFile) -> Slice:
    half = len(file) // 2
    return Slice(start=half, tokens=max(1, min(DEFAULT_TEST_TOKENS, len(file) - half - 1)))


def check_slice(file: TokenFile, part: Slice, length: int, name: str) -> None:
    if part.stop > len(file) > 0:
        raise UserError(
            f"{name} runs to token {part.stop:,}, past the end of {file.path}, which has "
            f"{len(file):,}. Lower its start or its tokens."
        )
    if not file.count_sequences(length, part):
        raise UserError(
            f"{name} is too short for one sequence of {length:,} tokens ({file.path} has "
            f"{len(file):,} in all). Widen it, lower model.context_length, or prepare the data "
            "with a larger --validation-fraction."
        )
    file.check_ids(part)


def _check_budget(train: TokenFile, config: Config, needed: int) -> None:
    length, epochs = config.model.context_length, config.data.max_epochs
    per_epoch = train.count_sequences(length) * length
    if needed <= per_epoch * epochs:
        return
    remedies = ["bring more data"]
    per_step = config.train.batch_size * length
    if most := per_epoch * epochs // per_step * per_step:
        remedies.append(f"lower train.tokens to {most}")
    if per_epoch:
        remedies.append(f"raise data.max_epochs to {-(-needed // per_epoch)}")
    raise UserError(
        f"{train.path} has too few tokens: {len(train):,}, and the run needs {needed:,} with "
        f"data.max_epochs at {epochs}. You can {', or '.join(remedies)}."
    )


def is_there(folder: Path) -> bool:
    return (folder / TRAIN_FILE).exists() and (folder / VALIDATION_FILE).exists()


def fetch(name: str, datasets: Path) -> Path:
    """The dataset's folder. Of the processes on a machine, one fills it while the rest wait."""
    folder, is_hub_id = datasets / name, HUB_ID.fullmatch(name)
    if not is_there(folder):
        if name not in BUILTIN_DATASETS and not is_hub_id:
            raise UserError(
                f"{folder} lacks {TRAIN_FILE} or {VALIDATION_FILE}. Make them with `gptlab prepare "
                f"SOURCE --out {folder}`, or set data.dataset to a Hub id such as user/name."
            )
        with files.lock(files.scratch(folder, "fetching")):
            if is_hub_id and not is_there(folder):
                download(name, folder)
            elif not is_there(folder):
                prepare_builtin(BUILTIN_DATASETS[name], folder)
    if is_hub_id:
        remove_partials(folder)
    return folder
