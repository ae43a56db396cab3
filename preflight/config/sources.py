"""Reads settings from their three sources. A flag beats the environment, which beats the file."""

import difflib
import os
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from preflight.config.options import DEFAULT_MAX_BYTES, OPTIONS, Config
from preflight.model.errors import BadInput
from preflight.model.secrets import redacted
from preflight.model.text import clipped

MAX_FILE_BYTES = 2**20
_PREFIX = "PREFLIGHT_"


@dataclass(frozen=True)
class _Setting:
    value: object
    origin: str

    def __str__(self) -> str:
        return f"{self.origin} = {clipped(redacted(repr(self.value)), 200)}"


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def variable_name(option: str) -> str:
    return _PREFIX + option.upper()


def suggestion(name: str, known: Collection[str]) -> str:
    """The end of an error message that offers the nearest known name, if one is near."""
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1))


def load_config(flags: Mapping[str, object], environ: Mapping[str, str]) -> Config:
    """`flags` holds option names and perhaps `config`; None stands for a flag that was not given."""
    path = flags.get("config") or environ.get(variable_name("config"))
    settings = _from_file(Path(os.path.expanduser(str(path)))) if path else {}
    settings |= _from_environment(environ)
    for name, given in flags.items():
        if name != "config" and given is not None:
            settings[_known(name, "option")] = _Setting(given, flag_name(name))
    try:
        config = Config.model_validate({name: setting.value for name, setting in settings.items()})
    except ValidationError as invalid:
        reasons = {str(error["loc"][0]): error["msg"].removeprefix("Value error, ") for error in invalid.errors()}
        raise BadInput("\n".join(f"{settings[name]}: {reason}" for name, reason in reasons.items())) from None
    if config.min_bytes > (config.max_bytes or DEFAULT_MAX_BYTES):
        low, high = settings.get("min_bytes", "--min-bytes = 8"), settings.get("max_bytes", "--max-bytes = 128M")
        raise BadInput(f"{low} is larger than {high}")
    return config


def _known(name: str, what: str) -> str:
    if name not in OPTIONS:
        raise BadInput(f"unknown {what} {name!r}.{suggestion(name, OPTIONS)}")
    return name


def _from_environment(environ: Mapping[str, str]) -> dict[str, _Setting]:
    """Only a near miss is refused: scripts have their own PREFLIGHT_ARGS, and a Service makes PREFLIGHT_PORT."""
    names = {variable_name(name): name for name in (*OPTIONS, "config")}
    given = {variable: value.strip() for variable, value in environ.items() if value.strip()}
    for variable in given.keys() - names.keys():
        if variable.startswith(_PREFIX):
            for near in difflib.get_close_matches(variable.removeprefix(_PREFIX).lower(), names.values(), 1, 0.85):
                raise BadInput(f"unknown variable {variable}. Did you mean {variable_name(near)}?")
    return {
        name: _Setting(given[variable], variable)
        for variable, name in names.items()
        if variable in given and name in OPTIONS
    }


def _read_toml(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise BadInput(f"config file {path} is larger than 1 MiB")
        text = content.decode("utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise BadInput(f"cannot read config file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"config file {path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"config file {path} is not valid TOML: {error}{_quoted_line(text, str(error))}") from None


def _quoted_line(text: str, error: str) -> str:
    """With escapes, because the fault is often a character that looks like another, or like nothing."""
    found = re.search(r"at line (\d+)", error)
    return ": " + clipped(redacted(ascii(text.split("\n")[int(found[1]) - 1].strip("\r"))), 120) if found else ""


def _from_file(path: Path) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {}
    for key, value in _read_toml(path).items():
        if isinstance(value, dict):
            raise BadInput(f"{path}: settings go at the top of the file, not under [{key}]")
        name = _known(key.strip().lower().replace("-", "_"), f"key in {path}:")
        if name in settings:
            raise BadInput(f"{path}: {name} is set twice, the second time as {key!r}")
        settings[name] = _Setting(value, f"{key} in {path}")
    return settings
