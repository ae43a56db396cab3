"""A flag beats the environment, which beats the user's file, which beats the site's."""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from pydantic import ValidationError

from preflight.config.options import DEFAULT_MAX_BYTES, OPTIONS, Config
from preflight.config.toml_file import read_toml
from preflight.model.errors import BadInput
from preflight.model.frozen import frozen
from preflight.model.text import clipped, suggestion

SITE_CONFIG = Path("/etc/preflight/config.toml")
_PREFIX = "PREFLIGHT_"
_TABLES = "command_check"
_ADDING_UP = ("plugin", _TABLES, "drain_on")
"""A stronger source adds to these, so that a user's plugin does not turn the site's off."""


@frozen
class _Setting:
    value: object
    origin: str

    def __str__(self) -> str:
        return f"{self.origin} = {clipped(repr(self.value), 200)}"


_Settings = Iterable[tuple[str, _Setting]]
_ANY_SIZES = {"min_bytes": _Setting(1, ""), "max_bytes": _Setting(2**50, "")}
Vet = Callable[[Path], None]
"""Called before a file is touched. It raises BadInput to refuse it."""


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def variable_name(option: str) -> str:
    return _PREFIX + option.upper()


def load_config(flags: Mapping[str, object], environ: Mapping[str, str]) -> Config:
    """`flags` holds option names and perhaps `config`; None stands for a flag that was not given."""
    return job_config(flags, environ, site=None)[0]


def job_config(
    flags: Mapping[str, object], environ: Mapping[str, str], site: Path | None, vet: Vet = lambda path: None
) -> tuple[Config, list[str]]:
    """With what is wrong in the site's file. That is left out, or one typo would stop every job of the cluster."""
    problems: list[str] = []
    settings = list(_settings(flags, environ, vet, problems))
    if problems:
        raise BadInput(problems[0])
    return _validated([*_usable(_from_site(site, vet, problems), problems), *settings]), problems


def usable_config(
    flags: Mapping[str, object], environ: Mapping[str, str], site: Path | None, vet: Vet = lambda path: None
) -> tuple[Config, list[str]]:
    """The settings that are good, and what is wrong with the others."""
    problems: list[str] = []
    good = _usable([*_from_site(site, vet, problems), *_settings(flags, environ, vet, problems)], problems)
    try:
        return _validated(good), problems
    except BadInput as error:  # Only the two sizes can be good apart and bad together.
        return _validated([each for each in good if each[0] not in _ANY_SIZES]), [*problems, str(error)]


def _usable(settings: _Settings, problems: list[str]) -> _Settings:
    good = []
    for setting in list(settings):
        try:
            _validated([*_ANY_SIZES.items(), setting])
            good.append(setting)
        except BadInput as error:
            problems.append(str(error))
    return good


def unknown_names(config: Config, checks: Collection[str]) -> list[str]:
    return [
        f"{flag}: there is no stage or check {clipped(repr(name), 80)}.{suggestion(name, checks)}"
        for flag, names in (("--only", config.only), ("--skip", config.skip))
        for name in names
        if name not in checks
    ]


def _validated(given: _Settings) -> Config:
    """`given` has the weakest first."""
    settings, lists = {}, {name: list[object]() for name in _ADDING_UP}
    for name, setting in given:
        if name in lists:
            lists[name] += getattr(_parsed({name: setting}), name)
        else:
            settings[name] = setting
    config = _parsed(settings).model_copy(
        update={name: tuple(dict.fromkeys(lists[name])) for name in lists if lists[name]}
    )
    if config.min_bytes > (config.max_bytes or DEFAULT_MAX_BYTES):
        low, high = settings.get("min_bytes", "--min-bytes = 8"), settings.get("max_bytes", "--max-bytes = 128M")
        raise BadInput(f"{low} is larger than {high}")
    return config


def _parsed(settings: Mapping[str, _Setting]) -> Config:
    try:
        return Config.model_validate({name: setting.value for name, setting in settings.items()})
    except ValidationError as invalid:
        reasons: dict[str, str] = {}
        for error in invalid.errors():
            name, *inner = error["loc"]
            key = "".join(f"{clipped(part, 40)}: " for part in inner if name == _TABLES and isinstance(part, str))
            reasons[str(name)] = key + error["msg"].removeprefix("Value error, ")
        raise BadInput("\n".join(f"{settings[name]}: {reason}" for name, reason in reasons.items())) from None


def _from_site(path: Path | None, vet: Vet, problems: list[str]) -> _Settings:
    """Its plugins are beside it, wherever a job starts."""
    for name, setting in _from_file(path, vet, problems, optional=True) if path else ():
        listed = [setting.value] if isinstance(setting.value, str) else setting.value
        if path and name == "plugin" and isinstance(listed, list):
            files = [str(path.parent / each) if str(each).endswith(".py") else each for each in listed]
            yield name, _Setting(files, setting.origin)
        else:
            yield name, setting


def _settings(flags: Mapping[str, object], environ: Mapping[str, str], vet: Vet, problems: list[str]) -> _Settings:
    """Weakest first. What cannot be read is added to `problems`."""
    if path := flags.get("config") or environ.get(variable_name("config")):
        yield from _from_file(Path(os.path.expanduser(str(path))), vet, problems)
    yield from _from_environment(environ, problems)
    for name, given in flags.items():
        if name != "config" and given is not None and _known(name, "option", problems):
            yield name, _Setting(given, flag_name(name))


def _known(name: str, what: str, problems: list[str]) -> bool:
    if name not in OPTIONS:
        problems.append(f"unknown {what} {clipped(repr(name), 80)}.{suggestion(name, OPTIONS)}")
    return name in OPTIONS


def _from_environment(environ: Mapping[str, str], problems: list[str]) -> _Settings:
    """Only a near miss is refused: scripts have their own PREFLIGHT_ARGS, and a Service makes PREFLIGHT_PORT."""
    names = {variable_name(name): name for name in (*OPTIONS, "config")}
    for variable, value in sorted(environ.items()):
        if not variable.startswith(_PREFIX) or not value.strip():
            continue
        if variable not in names:
            for near in difflib.get_close_matches(variable.removeprefix(_PREFIX).lower(), names.values(), 1, 0.85):
                problems.append(f"unknown variable {variable}. Did you mean {variable_name(near)}?")
        elif names[variable] in OPTIONS:
            yield names[variable], _Setting(value.strip(), variable)


def _from_file(path: Path, vet: Vet, problems: list[str], optional: bool = False) -> _Settings:
    try:
        vet(path)
    except BadInput as error:
        problems += [str(error)] if os.path.lexists(path) or not optional else []
        return
    seen = set()
    for key, value in ({} if optional and not os.path.lexists(path) else read_toml(path, problems)).items():
        name = key.strip().lower().replace("-", "_")
        if name == _TABLES:
            for table in value if isinstance(value, list) else [value]:
                yield name, _Setting([table], f"[[{name}]] in {path}")
        elif isinstance(value, dict):
            problems.append(f"{path}: settings go at the top of the file, not under [{clipped(key, 80)}]")
        elif name in seen:
            problems.append(f"{path}: {name} is set twice, the second time as {key!r}")
        elif _known(name, f"key in {path}:", problems):
            seen.add(name)
            yield name, _Setting(value, f"{key} in {path}")
