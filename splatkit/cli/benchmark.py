"""splatkit benchmark"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from splatkit.cli.output import print_facts
from splatkit.cli.parsing import given_settings, parse
from splatkit.core.errors import InputError, log
from splatkit.training.config import Config


@dataclass(frozen=True)
class Flags:
    """Train and score several scenes with photos held out, and print a table of them. Repeat the
    command to go on: finished scenes are kept. It exits with 1 if any scene failed."""

    scenes: tyro.conf.Positional[tuple[Path, ...]]
    """The captures."""
    out: Path
    """A folder for a run of each scene, results.md and results.csv. It takes only the settings
    that it began with."""
    settings: Annotated[Config, tyro.conf.arg(name="")] = field(default_factory=Config)
    config: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="PRESET|FILE")
    ] = ()
    """A preset or a TOML file, as for train."""
    lpips: bool = True
    """Also measure LPIPS. Its network is a download of 553 MB, once."""
    csv: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print CSV, not Markdown."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(Flags, "benchmark", arguments)
    if flags.csv and flags.json:
        raise InputError("--csv", "cannot go with --json", "Pass one of them")
    from splatkit.api.benchmark import benchmark

    settings = given_settings(flags.settings, arguments)
    results = benchmark(flags.scenes, flags.out, config=flags.config, lpips=flags.lpips, **settings)
    if flags.json:
        print_facts(results.as_dict(), as_json=True)
    else:
        print(results.csv if flags.csv else results.markdown, end="")
    log.info(f"The table is in {flags.out}, as results.md and results.csv.")
    return int(bool(results.failed))
