"""Find a config or a study, given a path or a shipped name."""

from pathlib import Path

from gpt.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
STUDIES = CONFIGS / "studies"
SUFFIXES = (".yaml", ".yml")


def shipped(folder: Path = CONFIGS) -> dict[str, Path]:
    paths = (path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)
    return {path.stem: path for path in sorted(paths, key=lambda path: path.stem)}


def find(name: str, *, named_in: Path | None = None, among: Path = CONFIGS) -> Path:
    """A user's own file wins over a shipped one, unless it is the file that has the name in it."""
    here = named_in.parent if named_in else Path()
    candidates = [folder / (name + end) for folder in (here, among) for end in ("", *SUFFIXES)]
    found = [path for path in candidates if path.is_file()]
    others = [path for path in found if not (named_in and path.samefile(named_in))]
    if found:
        return others[0] if others else found[0]
    nearby = [str(Path(name).parent / stem) for stem in shipped((here / name).parent)]
    where = f"{named_in}: " if named_in else ""
    raise UserError(
        f"{where}{name!r} is neither a file nor a shipped name. "
        + suggest(name, dict.fromkeys([*shipped(among), *nearby]))
    )


def name_of(config: str, among: Path = CONFIGS) -> str:
    """The default name of the output folder for a config or a study."""
    path = find(config, among=among)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name
