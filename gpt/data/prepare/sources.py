"""Turn the SOURCE arguments of a command into a list of sources, in a fixed order."""

import glob
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath

from gpt.console import say
from gpt.data.prepare import layout
from gpt.data.prepare.documents import Document, ReadOptions, Source, UnreadableError
from gpt.data.prepare.hub_text import hub_shards
from gpt.data.prepare.readers import is_plain_text, read_documents
from gpt.data.prepare.readers.archives import is_archive, members
from gpt.data.prepare.readers.file import File, format_of
from gpt.data.prepare.readers.text import has_separator, unused_separator
from gpt.data.token_file import CONVERT_HINT
from gpt.errors import UserError
from gpt.hub_client import is_hub_id


def find_sources(
    names: Iterable[str], options: ReadOptions, out: Path | None = None
) -> tuple[list[Source], list[str]]:
    """Also returns the files that were skipped as unreadable. `out` is never read."""
    search = _Search(options, out.resolve() if out else None)
    for name in names:
        # PTH207: Path.glob takes no absolute pattern.
        if (path := Path("/dev/stdin" if name == "-" else name)).exists():
            if not path.is_dir() and not is_archive(File.on_disk(path)):
                layout.refuse_split(options.split, path)
            search.add(search.in_folder(path) if path.is_dir() else [path])
        elif matches := sorted(map(Path, glob.glob(name, recursive=True))):  # noqa: PTH207
            search.add(file for match in matches for file in search.below(match))
        elif is_hub_id(name):
            search.sources |= {shard.name: shard for shard in hub_shards(name, options)}
        else:
            raise UserError(f"{name} matches no file or folder, and is not a Hub id (user/name).")
    search.tell_what_was_left_out()
    if options.separator and not search.has_met_separator:
        raise unused_separator(options.separator, "these sources")
    return list(search.sources.values()), search.skipped


@dataclass
class _Search:
    options: ReadOptions
    out: Path | None
    sources: dict[object, Source] = field(default_factory=dict)
    """A file that is named twice is read once."""
    not_text: dict[PurePath, None] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    has_met_separator: bool = False

    def below(self, path: Path, seen: set[Path] | None = None) -> Iterator[Path]:
        """In depth, leaving out hidden files and our own output."""
        seen = set() if seen is None else seen
        if not path.is_dir():
            yield from [path] if path.is_file() else []
        elif path.resolve() not in seen and path.resolve() != self.out:
            seen.add(path.resolve())
            for child in sorted(path.iterdir()):
                if not layout.is_hidden(PurePath(child.name)):
                    yield from self.below(child, seen)

    def in_folder(self, folder: Path) -> list[Path]:
        if declared := layout.declared_files(folder, self.options):
            return declared
        paths = layout.without_scripts(folder, list(filter(self._is_text, self.below(folder))))
        sizes: dict[PurePath, int] = {p.relative_to(folder): p.stat().st_size for p in paths}
        return [folder / path for path in layout.data_files(sizes, folder, self.options.split)]

    def add(self, paths: Iterable[Path]) -> None:
        for path in filter(self._is_text, paths):
            if path.resolve() not in self.sources and (source := self._source(path)):
                self.sources[path.resolve()] = source

    def tell_what_was_left_out(self) -> None:
        if not (example := next(iter(self.not_text), None)):
            return
        tokens = next((p for p in self.not_text if format_of(p) in layout.TOKEN_FORMATS), None)
        hint = CONVERT_HINT if tokens else "Save it as text first."
        if not self.sources:
            raise UserError(f"{tokens or example} is not text, and there is nothing else. {hint}")
        message = f"Files left out as not text: {len(self.not_text)}, such as {tokens or example}"
        say(f"{message}. {hint}" if tokens else message)

    def _is_text(self, path: PurePath) -> bool:
        if not (is_text := layout.is_text(path)):
            self.not_text[path] = None
        return is_text

    def _source(self, path: Path) -> Source | None:
        file, stat, options = File.on_disk(path), path.stat(), self.options
        # A pipe can be read once, and may bring something else the next time.
        state = (stat.st_size, stat.st_mtime_ns) if path.is_file() else uuid.uuid4()
        try:
            if is_archive(file):
                documents = partial(_read_members, file, self._chosen_members(file), options)
            else:
                documents = partial(read_documents, file, options)
                self._try_out(file)
        except UnreadableError as error:
            self._skip(file, error)
            return None
        # The name goes into the dataset's record, which may be shared, so it has no folders.
        return Source(path.name, documents, f"{path.resolve()} {state} {options}")

    def _chosen_members(self, archive: File) -> set[int]:
        """By their places in the archive. Of a file that was added again, the last one counts."""
        sizes, places = dict[PurePath, int](), dict[tuple[int, PurePath], int]()
        for place, member in enumerate(members(archive)):
            if layout.is_hidden(member.name) or not self._is_text(member.file.path):
                continue
            if is_archive(member.file):
                raise UserError(
                    f"{archive} holds another archive, {member.name}. Unpack the outer one first."
                )
            sizes[member.name] = member.size
            places[member.part, member.name] = place
        names = set(layout.data_files(sizes, Path(archive.path), self.options.split))
        chosen = {place for (_, name), place in places.items() if name in names}
        for place, member in enumerate(members(archive)):
            if not self.options.skip_unreadable and not self._seeks_separator:
                break
            try:
                if place in chosen:
                    self._try_out(member.file)
            except UnreadableError as error:
                chosen.remove(place)
                self._skip(member.file, error)
        return chosen

    @property
    def _seeks_separator(self) -> bool:
        return bool(self.options.separator) and not self.has_met_separator

    def _try_out(self, file: File) -> None:
        """A file is skipped whole, so its faults have to be known before any of it is used."""
        options = self.options
        if options.skip_unreadable and not file.is_pipe:
            for document in read_documents(file, options):
                deque(document, maxlen=0)
        if self._seeks_separator and is_plain_text(file, options):
            self.has_met_separator = file.is_pipe or has_separator(file, options)

    def _skip(self, file: File, error: UnreadableError) -> None:
        if not self.options.skip_unreadable:
            raise error
        say(f"Skipped: {error.problem}")
        self.skipped.append(file.path.name)


def _read_members(archive: File, chosen: set[int], options: ReadOptions) -> Iterator[Document]:
    for place, member in enumerate(members(archive)):
        if place in chosen:
            yield from read_documents(member.file, options)
