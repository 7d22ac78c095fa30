"""Fetch and open a run's datasets, and check that they suit its config."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpt import files
from gpt.config import Config, Slice
from gpt.data.builtin import BUILTIN_DATASETS, prepare_builtin
from gpt.data.checksums import full_checksum
from gpt.data.dataset_folder import FORMAT_VERSION, RECORD_FILE, TRAIN_FILE, VALIDATION_FILE
from gpt.data.download import download, public_origin, remove_partials
from gpt.data.mixture import counts
from gpt.data.plausibility import check_plausible
from gpt.data.token_file import CONVERT_HINT, TokenFile
from gpt.data.unseen import ConsumedData, Unseen
from gpt.errors import UserError, check_format
from gpt.hub_client import HUB_ID

DEFAULT_VALIDATION_TOKENS = 1_000_000
DEFAULT_TEST_TOKENS = 19_660_800


@dataclass(frozen=True)
class HeldOut:
    """Tokens to measure a loss on."""

    file: TokenFile
    part: Slice


@dataclass(frozen=True)
class TokenData:
    train: list[TokenFile]
    """One for each dataset of the mixture."""
    validation: HeldOut | None
    """None, as is `test`, where the dataset holds nothing out."""
    test: HeldOut | None
    test_sets: dict[str, HeldOut]
    fingerprints: dict[str, str]
    checksums: dict[str, str]
    hub_datasets: list[str]
    visits: list[Sequence[ConsumedData]]
    """For each training file, what the model's earlier runs have read of it."""


def role(side: str, number: int) -> str:
    """The key of a file's fingerprint, such as "train 2". `number` counts the datasets from 0."""
    return f"{side} {number + 1}" if number else side


def open_dataset(
    config: Config, datasets: Path, tokens_needed: int, visits: Mapping[str, Sequence[ConsumedData]]
) -> TokenData:
    """`visits` says what earlier runs have read, by the fingerprint of the training file."""
    data = config.data
    folders = {name: fetch(name, datasets) for name in [*data.weights, *data.test_sets]}

    def open_file(name: str, file: str) -> TokenFile:
        return open_tokens(folders[name] / file, data.tokenizer, config.model.vocab_size)

    train = [open_file(name, TRAIN_FILE) for name in data.weights]
    validation_file = open_file(next(iter(data.weights)), VALIDATION_FILE)
    used = {role("train", number): file for number, file in enumerate(train)}
    used["validation"] = validation_file
    fingerprints = {key: file.fingerprint() for key, file in used.items()}
    _check_enough_tokens(train, config, tokens_needed)

    validation, test = _validation_and_test(validation_file, config)
    test_sets = {}
    for name in data.test_sets:
        file = open_file(name, VALIDATION_FILE)
        check_slice(file, default_test(file), config.model.context_length, f"The test set {name}")
        test_sets[name] = HeldOut(file, default_test(file))
    origins = [public_origin(folder) for folder in folders.values()]
    return TokenData(
        train=train,
        validation=validation,
        test=test,
        test_sets=test_sets,
        fingerprints=fingerprints,
        checksums={key: full_checksum(file) for key, file in used.items()},
        hub_datasets=[origin for origin in origins if origin],
        visits=[visits.get(fingerprints[role("train", n)], ()) for n in range(len(train))],
    )


def _validation_and_test(file: TokenFile, config: Config) -> tuple[HeldOut | None, HeldOut | None]:
    if not len(file):  # the config may have inherited slices, which are then ignored
        return None, None
    validation = config.data.validation or default_validation(file)
    test = config.data.test or default_test(file)
    check_slice(file, validation, config.model.context_length, "data.validation")
    check_slice(file, test, config.model.context_length, "data.test")
    if validation.start < test.stop and test.start < validation.stop:
        raise UserError(
            f"data.validation (tokens {validation.start:,} to {validation.stop:,}) and data.test "
            f"({test.start:,} to {test.stop:,}) overlap in {file.path}. Move or shorten one."
        )
    return HeldOut(file, validation), HeldOut(file, test)


def repeats(data: TokenData, config: Config, tokens: int) -> list[str]:
    """A warning for each dataset in which this run will read text that earlier runs have read."""
    length = config.model.context_length
    needs = counts(tokens // length, list(config.data.weights.values()))
    warnings = []
    for name, file, consumed, needed in zip(config.data.weights, data.train, data.visits, needs):
        unseen = Unseen(len(file), consumed)
        if consumed and needed > unseen.count(length):
            warnings.append(_repeat_warning(name, unseen, length))
    return warnings


def _repeat_warning(name: str, unseen: Unseen, length: int) -> str:
    unread = unseen.unread_tokens
    usable = unseen.count(length) * length
    if not unseen.is_scattered(length):
        return f"Earlier runs left {unread:,} tokens of {name} unread. Then it is read again."
    amount = f"at least {unread:,} tokens" if unread else "an unknown part"
    reading = f"takes {usable:,} of them first, and then reads" if usable else "reads"
    return (
        f"Earlier runs left {amount} of {name} unread, scattered in pieces that do not fit this "
        f"context length. So this run {reading} from the whole dataset, and may repeat their text."
    )


def check_held_out(data: TokenData) -> None:
    tests = [test.file for test in (data.test, *data.test_sets.values()) if test]
    for train, test in itertools.product(data.train, tests):
        if len(train) == len(test) and full_checksum(train) == full_checksum(test):
            raise UserError(
                f"{train.path} and {test.path} hold the same tokens, so the test loss would be of "
                "text that was trained on. Hold some out, as `gptlab prepare` does."
            )


def find_dataset(datasets: Path, fingerprints: dict[str, str], number: int) -> str | None:
    """The name of a folder in `datasets` with the same tokens as a run's dataset `number`."""
    train = fingerprints.get(role("train", number))
    validation = fingerprints.get(role("validation", number))  # only the first dataset has one
    for path in sorted([*datasets.glob(f"*/{TRAIN_FILE}"), *datasets.glob(f"*/*/{TRAIN_FILE}")]):
        with suppress(UserError, OSError):
            if TokenFile.open(path).fingerprint() != train:
                continue
            held_out = path.with_name(VALIDATION_FILE)
            if not validation or TokenFile.open(held_out).fingerprint() == validation:
                return str(path.parent.relative_to(datasets))
    return None


def open_tokens(path: Path, tokenizer: str, vocab_size: int) -> TokenFile:
    """Open a token file, unless the record beside it names another tokenizer."""
    record = path.with_name(RECORD_FILE)
    if record.is_file():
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


def check_ids(file: TokenFile, tokenizer: str, added_tokens: int) -> None:
    """Refuse ids that another program wrote, if they do not look like this tokenizer's."""
    values = files.peek_json(file.path.with_name(RECORD_FILE))
    is_our_own = "documents" in values  # only a dataset that gptlab tokenised has this count
    if not is_our_own and not values.get("trust_tokenizer"):
        check_plausible(file.path, file.tokens, tokenizer, added_tokens)


def default_validation(file: TokenFile) -> Slice:
    return Slice(start=0, tokens=max(1, min(DEFAULT_VALIDATION_TOKENS, len(file) // 2)))


def default_test(file: TokenFile) -> Slice:
    half = len(file) // 2
    return Slice(start=half, tokens=max(1, min(DEFAULT_TEST_TOKENS, len(file) - half - 1)))


def check_slice(file: TokenFile, part: Slice, length: int, name: str) -> None:
    if not len(file):
        raise UserError(f"{file.path} is empty. Prepare it with a --validation-fraction above 0.")
    if part.stop > len(file):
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


def _check_enough_tokens(train: list[TokenFile], config: Config, tokens: int) -> None:
    length = config.model.context_length
    epochs = config.data.max_epochs
    needs = counts(tokens // length, list(config.data.weights.values()))
    for file, needed in zip(train, needs):
        per_epoch = file.count_sequences(length)
        if needed <= per_epoch * epochs:
            continue
        remedies = ["bring more data" if len(train) == 1 else "lower its weight"]
        per_step = config.train.batch_size * length
        # In a mixture, a dataset can be a few sequences ahead of its exact fraction.
        available = max(0, per_epoch * epochs - 2 * (len(train) - 1))
        steps = available * tokens // needed // per_step
        if steps:
            remedies.append(f"lower train.tokens to {steps * per_step}")
        if per_epoch:
            remedies.append(f"raise data.max_epochs to {math.ceil(needed / per_epoch)}")
        raise UserError(
            f"{file.path} has too few tokens: {len(file):,}, and the run needs {needed * length:,} "
            f"with data.max_epochs at {epochs}. You can {', or '.join(remedies)}."
        )


def is_there(folder: Path) -> bool:
    return (folder / TRAIN_FILE).exists() and (folder / VALIDATION_FILE).exists()


def refuse_other_tokens(folder: Path) -> None:
    others = [*folder.glob("*.bin"), *folder.glob("*.npy")]
    if others:
        raise UserError(f"{folder} has {others[0].name}, and no {TRAIN_FILE}. {CONVERT_HINT}")


def fetch(name: str, datasets: Path) -> Path:
    """The dataset's folder. Of the processes on a machine, one fills it while the rest wait."""
    folder = datasets / name
    is_hub_id = HUB_ID.fullmatch(name)
    if not is_there(folder):
        refuse_other_tokens(folder)
        if name not in BUILTIN_DATASETS and not is_hub_id:
            raise UserError(
                f"{folder} lacks {TRAIN_FILE} or {VALIDATION_FILE}. Make them with `gptlab prepare "
                f"SOURCE --out {folder}`, or name a Hub id such as user/name."
            )
        with files.lock(files.scratch(folder, "fetching")):
            if is_hub_id and not is_there(folder):
                download(name, folder)
            elif not is_there(folder):
                prepare_builtin(BUILTIN_DATASETS[name], folder)
    elif is_hub_id and files.is_locked(files.scratch(folder, "fetching")):
        # The files are in place a moment before their checksums are on record.
        files.lock(files.scratch(folder, "fetching")).close()
    if is_hub_id:
        remove_partials(folder)
    return folder
