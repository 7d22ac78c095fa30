"""The checks before a run writes anything. If one rank refuses, they all do."""

from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

from gpt.config import Config
from gpt.config.loading import MIXTURE_KEY, Setting, build_config
from gpt.data.batches import Batch
from gpt.data.dataset import TokenData, fetch, find_dataset, is_there
from gpt.errors import UserError
from gpt.model.build import build_model
from gpt.model.passes import fixed_ids
from gpt.parts.provenance import checkout
from gpt.records.checkpoint import WEIGHTS_FILE, damage, manifests, newest_manifest
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import LOCAL_DATASET, RunRecord
from gpt.training.code_check import OWN_FOLDER, CodeGuard, check_same, code_change
from gpt.training.compile_check import CompilerFault, check_gradients
from gpt.training.devices.failures import explain_failures
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.devices.world import World, in_background
from gpt.training.parents import check_branch, own_parent
from gpt.training.part_checks import check_spec, optimizer_process_group
from gpt.training.preflight import make_record
from gpt.training.spec import Loader, RunSpec, resolve
from gpt.training.trainer import Trainer

HEAD_START_SECONDS = 5  # a download that takes longer is worth compiling during
# These settings may change on a resume, but the ranks have to agree on them to sync together.
SYNC_KEYS = ("checkpoint_interval", "probe_interval", "divergence_patience", "keep_steps")


def resolve_and_check(
    settings: list[Setting], datasets: Path, folder: RunFolder, world: World, trust_code: bool
) -> RunSpec:
    typed = build_config(settings)
    settings = settings + world.run_on_all_ranks(lambda: _unnamed_datasets(typed, datasets, folder))
    parent = None
    if typed.train.parent:  # the run's checkpoints may be on only one of the machines
        parent = world.first_found(world.run_on_all_ranks(lambda: own_parent(folder)))
    spec = world.run_on_all_ranks(lambda: resolve(settings, Loader(trust_code), parent))
    check_spec(spec, settings, world, world.size, is_new=_is_new(folder, world))
    return spec


def choose_precision(spec: RunSpec, folder: RunFolder, world: World) -> World:
    """A run keeps the precision of the checkpoint from which it resumes or branches."""
    earlier = newest_manifest(folder)
    if not earlier and spec.branch_point:
        earlier = spec.branch_point.manifest
    return world.for_run(spec.schedule, earlier.precision if earlier else None)


def open_run(
    spec: RunSpec, datasets: Path, folder: RunFolder, world: World
) -> tuple[TokenData, RunRecord]:
    """Fetch and open the data, and record all that the result will depend on."""
    _compile_while_fetching(spec, datasets, world)
    is_new = _is_new(folder, world)

    def open_and_check() -> tuple[TokenData, RunRecord]:
        data = spec.open_data(datasets)
        microbatch = microbatch_size(spec.config, world.size, world.device)
        record = make_record(spec, data, microbatch, checkout().commit, world.device.precision)
        if spec.branch_point:
            for warning in check_branch(record, spec.branch_point):
                world.say(warning)
        elif is_new and not folder.report_file.exists():
            spec.check_data(data)
        return data, record

    data, record = world.run_on_all_ranks(open_and_check)
    _check_ranks_agree(record, world)
    return data, record


def finished_report(
    spec: RunSpec, record: RunRecord, folder: RunFolder, world: World, guard: CodeGuard
) -> RunReport | None:
    """The report of a run that has nothing left to do. Refuses a folder that holds another run."""

    def settled_report() -> RunReport | None:
        report = folder.report()
        if report:
            check_same(report, record, folder)
        for _, manifest in manifests(folder):
            check_same(manifest, record, folder)
        return report if report and report.settles(record.config) else None

    def has_its_weights(report: RunReport | None) -> bool:
        if not report or world.local_rank > 0:  # one rank on each machine is enough
            return False
        final = [path for path, manifest in manifests(folder) if manifest.step == report.steps]
        return report.status == "diverged" or any(not damage(p, (WEIGHTS_FILE,)) for p in final)

    own_report = world.run_on_all_ranks(settled_report)
    is_whole = world.run_on_all_ranks(lambda: has_its_weights(own_report))
    report = world.first_found(own_report if is_whole else None)
    if any(world.gather(bool(own_report))) and not report:
        world.say(f"{folder.path} was finished, but its final weights are missing or damaged.")

    def check_code() -> None:
        # A run that goes on has its logits checked later, as it is restored.
        change = code_change(folder, record, spec, check_logits=is_whole)
        guard.check(change, OWN_FOLDER)
        if change and report:
            world.say(f"The result is from before the change to {change.names}.")

    world.run_on_all_ranks(check_code)
    return report


def _is_new(folder: RunFolder, world: World) -> bool:
    return not any(world.gather(bool(folder.checkpoints())))


def _unnamed_datasets(config: Config, datasets: Path, folder: RunFolder) -> list[Setting]:
    """An uploaded run does not name its local datasets, so those are found by their tokens."""

    def own_name(number: int, name: str) -> str:
        if not name.startswith(LOCAL_DATASET) or (datasets / name).exists():
            return name
        earlier = newest_manifest(folder)
        found = earlier and find_dataset(datasets, earlier.fingerprints, number)
        if not found:
            raise UserError(
                "This config was published without the name of its dataset. Name the same data "
                "with --set data.dataset=NAME."
            )
        return found

    weights = {own_name(n, name): w for n, (name, w) in enumerate(config.data.weights.items())}
    return [] if weights == config.data.weights else [Setting(MIXTURE_KEY, weights, str(datasets))]


def _compile_while_fetching(spec: RunSpec, datasets: Path, world: World) -> None:
    """Fill the compiler's cache during a long download, so that the run itself compiles quickly."""
    config = spec.config
    names = [*config.data.weights, *config.data.test_sets]
    has_all_data = all(is_there(datasets / name) for name in names)
    if not world.device.compiled or all(world.gather(has_all_data)):
        return
    fetching = in_background(lambda: [fetch(name, datasets) for name in names])

    def has_arrived() -> bool:
        wait([fetching], HEAD_START_SECONDS)
        return fetching.done() and bool(fetching.result())

    def compile_a_step() -> None:
        trainer = Trainer(build_model(config.model, config.train.seed), spec, world)
        length = config.model.context_length + 1
        ids = fixed_ids(trainer.microbatch_size, length, config.model.vocab_size)
        check_gradients(trainer, Batch.from_sequences(ids, world.size))

    if not all(world.gather(world.run_on_all_ranks(has_arrived))):
        world.say("Compiling while the data arrives")
        # The run itself will meet any fault again, and deal with it.
        with optimizer_process_group(config, world), explain_failures(config, world):
            with suppress(CompilerFault):
                compile_a_step()
            world.device.release_memory()
    world.run_on_all_ranks(fetching.result)


def _check_ranks_agree(record: RunRecord, world: World) -> None:
    def facts(record: RunRecord) -> dict[str, object]:
        return {
            "the token files": (record.checksums, record.test_checksums),
            MIXTURE_KEY: list(record.config.data.weights.values()),
            "their code": record.code and record.code.fingerprint,
            **{f"train.{key}": getattr(record.config.train, key) for key in SYNC_KEYS},
        }

    first, *others = world.gather(record)
    for rank, other in enumerate(others, 1):
        differing = list(first.config.differences(other.config))
        differing += [name for name, value in facts(first).items() if facts(other)[name] != value]
        if differing:
            raise UserError(
                f"Ranks 0 and {rank} differ in {', '.join(differing)}. Give every machine the same "
                "config, code and data."
            )
