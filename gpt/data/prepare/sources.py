"""Turn the SOURCE arguments of a command into a list of sources, in a fixed order."""

import glob
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath

from gpt.console import say
from gpt.data.prepare import layout
from gpt.data.prepare.documents import Document, ReadOptions, Source, UnreadableError
from gpt.data.prepare.hub_text import hub_shards
from gpt.data.prepare.readers import READERS, read_documents
from gpt.data.prepare.readers.archives import is_archive, members
from gpt.data.prepare.readers.file import File, format_of
from gpt.data.prepare.readers.text import has_separator, unused_separator
from gpt.data.token_file import CONVERT_HINT
from gpt.errors import UserError
from gpt.hub_client import is_hub_id

FORMAT_HINT = "If a file's name does not show its format, add --format"
# Options that only some sources use, and which sources those are.
OPTION_USES = {
    "--text-column": f"records, as in JSON, CSV or Parquet, not for plain text. {FORMAT_HINT}",
    "--quoting": f"CSV and TSV files. {FORMAT_HINT}",
    "--escapes": f"CSV and TSV files. {FORMAT_HINT}",
    "--subset": "a Hub dataset, or a folder whose card lists subsets",
    "--revision": "a Hub dataset",
}


def find_sources(
    names: Iterable[str], options: ReadOptions, out: Path | None = None
) -> tuple[list[Source], list[str]]:
    """Also returns the files that were skipped as unreadable. The folder `out` is never read."""
    search = _Search(options, out.resolve() if out else None)
    for name in names:
        search.add(name)
    search.report_files_that_are_not_text()
    search.refuse_unused_options()
    return list(search.sources.values()), search.skipped


@dataclass
class _Search:
    options: ReadOptions
    out: Path | None
    sources: dict[object, Source] = field(default_factory=dict)
    """By path, so that a file that is named twice is read once."""
    not_text: list[PurePath] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    used_options: set[str] = field(default_factory=set)

    def add(self, name: str) -> None:
        path = Path("/dev/stdin" if name == "-" else name)
        if path.is_dir():
            self._add_files(self._files_of_folder(path))
            return
        if path.exists():
            if not is_archive(File.on_disk(path)):
                layout.refuse_split(self.options.split, path)
            self._add_files([path])
            return
        matches = glob.glob(name, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute path)
        for match in sorted(map(Path, matches)):
            self._add_files(self._walk(match, seen=set()))
        if matches:
            return
        if not is_hub_id(name):
            raise UserError(f"{name} matches no file or folder, and is not a Hub id (user/name).")
        self.sources |= {shard.name: shard for shard in hub_shards(name, self.options)}
        self.used_options |= {"--text-column", "--subset", "--revision"}

    def report_files_that_are_not_text(self) -> None:
        if not self.not_text:
            return
        token_files = [path for path in self.not_text if format_of(path) in layout.TOKEN_FORMATS]
        example = (token_files or self.not_text)[0]
        if not self.sources:
            hint = CONVERT_HINT if token_files else "Save it as text first."
            raise UserError(f"{example} is not text, and there is nothing else. {hint}")
        message = f"Files left out as not text: {len(set(self.not_text))}, such as {example}"
        say(f"{message}. {CONVERT_HINT}" if token_files else message)

    def refuse_unused_options(self) -> None:
        options = self.options
        if self._separator_is_unmatched:
            raise unused_separator(options.separator, "these sources")
        given = {
            "--text-column": options.text_columns != ["text"],
            "--quoting": options.quoting,
            "--escapes": options.escapes,
            "--subset": options.subset,
            "--revision": options.revision,
        }
        for option, use in OPTION_USES.items():
            if self.sources and given[option] and option not in self.used_options:
                raise UserError(
                    f"{option} applies to none of these sources, so drop it. It is for {use}."
                )

    def _walk(self, path: Path, seen: set[Path]) -> Iterator[Path]:
        """Every file at or below `path`, except for hidden files and our own output."""
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen and path.resolve() != self.out:
            seen.add(path.resolve())
            for child in sorted(path.iterdir()):
                if not layout.is_hidden(PurePath(child.name)):
                    yield from self._walk(child, seen)

    def _files_of_folder(self, folder: Path) -> list[Path]:
        paths = layout.saved_files(folder, self.options.split)
        if paths:
            return paths
        paths = layout.card_files(folder, self.options)
        if paths:
            self.used_options.add("--subset")
            return paths
        paths = [path for path in self._walk(folder, seen=set()) if self._is_text(path)]
        paths = layout.without_loading_scripts(folder, paths)
        sizes: layout.Sizes = {path.relative_to(folder): path.stat().st_size for path in paths}
        return [folder / path for path in layout.data_files(sizes, folder, self.options.split)]

    def _is_text(self, path: PurePath) -> bool:
        if layout.is_text(path):
            return True
        self.not_text.append(path)
        return False

    def _add_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if self._is_text(path) and path.resolve() not in self.sources:
                try:
                    self.sources[path.resolve()] = self._source(path)
                except UnreadableError as error:
                    self._skip(path, error)

    def _source(self, path: Path) -> Source:
        file = File.on_disk(path)
        stat = path.stat()
        # A pipe can be read once, and may bring something else the next time.
        state = uuid.uuid4() if file.is_pipe else (stat.st_size, stat.st_mtime_ns)
        if is_archive(file):
            documents = partial(_read_members, file, self._choose_members(file), self.options)
        else:
            self._note_format(file.path)
            self._read_ahead(file)
            documents = partial(read_documents, file, self.options)
        # The name goes into the dataset's record, which may be shared, so it has no folders.
        return Source(path.name, documents, f"{path.resolve()} {state} {self.options}")

    def _choose_members(self, archive: File) -> set[int]:
        """Their positions in the archive. Of a file that was added again, the last one counts."""
        sizes: dict[PurePath, int] = {}
        positions: dict[tuple[int, PurePath], int] = {}
        for position, member in enumerate(members(archive)):
            if layout.is_hidden(member.name) or not self._is_text(member.file.path):
                continue
            if is_archive(member.file):
                raise UserError(
                    f"{archive} holds another archive, {member.name}. Unpack the outer one first."
                )
            sizes[member.name] = member.size
            positions[member.part, member.name] = position
        names = set(layout.data_files(sizes, Path(archive.path), self.options.split))
        for name in names:
            self._note_format(name)
        chosen = {position for (_, name), position in positions.items() if name in names}
        for position, member in enumerate(members(archive)):
            if not self.options.skip_unreadable and not self._separator_is_unmatched:
                break
            try:
                if position in chosen:
                    self._read_ahead(member.file)
            except UnreadableError as error:
                chosen.remove(position)
                self._skip(member.file.path, error)
        return chosen

    def _note_format(self, path: PurePath) -> None:
        file_format = self.options.format or format_of(path)
        if file_format in READERS:
            self.used_options.add("--text-column")
        if file_format in ("csv", "tsv"):
            self.used_options |= {"--quoting", "--escapes"}

    @property
    def _separator_is_unmatched(self) -> bool:
        return bool(self.options.separator) and "--separator" not in self.used_options

    def _read_ahead(self, file: File) -> None:
        """Find what must be known before tokenising starts: damage to skip, and the separator."""
        options = self.options
        if options.skip_unreadable and not file.is_pipe:
            for document in read_documents(file, options):
                for _ in document:
                    pass
        if not self._separator_is_unmatched or (options.format or file.format) in READERS:
            return
        if file.is_pipe or has_separator(file, options):  # a pipe is checked while it is read
            self.used_options.add("--separator")

    def _skip(self, path: PurePath, error: UnreadableError) -> None:
        if not self.options.skip_unreadable:
            raise error
        say(f"Skipped: {error.problem}")
        self.skipped.append(path.name)


def _read_members(archive: File, chosen: set[int], options: ReadOptions) -> Iterator[Document]:
    for position, member in enumerate(members(archive)):
        if position in chosen:
            yield from read_documents(member.file, options)
