"""The command line. Each command's code is imported only when it runs."""

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from preflight import __version__
from preflight.config.options import OPTIONS
from preflight.config.sources import flag_name
from preflight.model.errors import BadInput, Exit
from preflight.model.text import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each setting, in place of its `**flags`. `Config` validates their text."""

    def option(name: str, kind: Any, *spellings: str, **details: Any) -> inspect.Parameter:
        default = typer.Option(None, *spellings, show_default=False, **details)
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)

    options = [option("config", str | None, "--config", metavar="FILE", help="TOML settings.")]
    for name, field in OPTIONS.items():
        extra: Any = field.json_schema_extra
        flag, text = flag_name(name), f"{field.description} Default: {extra['shown']}."
        if extra["metavar"]:
            options.append(option(name, str | None, flag, metavar=extra["metavar"], help=text))
        else:
            options.append(option(name, bool | None, f"{flag}/--no-{flag[2:]}", help=text))
    # deepspeed and torch.distributed.launch pass it, as well as setting LOCAL_RANK.
    options.append(option("local_rank", int | None, "--local_rank", "--local-rank", hidden=True))
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    command.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    command.__annotations__.update({parameter.name: parameter.annotation for parameter in options})
    return command


def _flags(context: typer.Context, flags: dict[str, Any]) -> dict[str, Any]:
    """Those given before the command's name count too."""
    given = {name: value for name, value in flags.items() if value is not None and name != "local_rank"}
    return dict(context.obj or {}) | given


@app.callback(invoke_without_command=True)
@_with_options
def job(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    **flags: Any,
) -> None:
    """Check this job, under whatever launched it, or this machine if nothing did.

    Each option is also PREFLIGHT_<NAME> in the environment, and <name> in the --config file.
    """
    context.obj = _flags(context, flags)
    if version:
        print(f"preflight {__version__}")
        raise typer.Exit
    if not context.invoked_subcommand:
        from preflight.commands.check import check

        raise typer.Exit(check(context.obj))


@app.command(context_settings={"allow_interspersed_args": False})
@_with_options
def run(
    context: typer.Context, command: Annotated[list[str], typer.Argument(metavar="-- CMD...")], **flags: Any
) -> None:
    """Check this job, then on a pass become CMD."""
    from preflight.commands.check import check

    raise typer.Exit(check(_flags(context, flags), command))


@app.command()
@_with_options
def node(
    context: typer.Context,
    active: Annotated[bool, typer.Option("--active", help="Add the checks that need torch.")] = False,
    drain: Annotated[bool, typer.Option("--drain", help="On a failure, drain this node through scontrol.")] = False,
    **flags: Any,
) -> None:
    """Check this node alone, for a Slurm prolog or health check."""
    from preflight.commands.node import node

    raise typer.Exit(node(_flags(context, flags), active, drain))


@app.command()
def explain(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, or - for standard input.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Read a failed job's logs and name the cause."""
    from preflight.commands.explain import explain

    raise typer.Exit(explain(paths, as_json))


class Format(str, Enum):
    text = "text"
    json = "json"
    html = "html"
    junit = "junit"
    prometheus = "prometheus"


@app.command()
def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    form: Annotated[Format, typer.Option("--format")] = Format.text,
) -> None:
    """Merge the rank reports in DIR and write them to standard output."""
    from preflight.commands.report import report

    raise typer.Exit(report(directory, form.value))


def main() -> NoReturn:
    code: int = Exit.PASSED
    try:
        app(prog_name="preflight")
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else code
    except BadInput as error:
        print(f"preflight: {printable(str(error))}", file=sys.stderr)
        code = Exit.BAD_INPUT
    except Exception:
        print(f"{traceback.format_exc()}preflight: this is a bug in preflight itself.", file=sys.stderr)
        code = Exit.BROKEN
    if sys.argv[1:2] == ["node"] and code != Exit.FAILED:
        code = Exit.PASSED  # Slurm drains a node whose prolog fails, and a mistyped flag is not the node's fault.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)  # A thread that is stuck in a write must not hold up the exit.
