"""A tuning as a TOML file. docs/tuning.md gives the format."""

import dataclasses
from pathlib import Path

from espjax.errors import InputError
from espjax.store.text import expand
from espjax.sweeps.file import SweepFile, read_table
from espjax.tuning.search import OPTIONS, Search
from espjax.tuning.study import Study


@dataclasses.dataclass(frozen=True)
class TuningFile:
    """What a file says, as plain data."""

    sweep: SweepFile
    search: Search

    @classmethod
    def read(cls, path: Path) -> "TuningFile":
        table = read_table(path)
        for name in (name for name in ("grid", "sample") if name in table):
            raise InputError(f"{path} has a [{name}], and a tuning takes ranges under [tune].")
        sweep = SweepFile.from_table(table, path, also=("tune", *OPTIONS))
        if len(sweep.algorithms) > 1 or len(sweep.envs) > 1:
            raise InputError("A tuning is of one algorithm on one env; write a file for each pair.")
        options = {name: table[name] for name in OPTIONS if name in table}
        return cls(sweep, Search.read(expand(table.get("tune", {}), path.parent), options))

    def study(self) -> Study:
        (subject,), sweep = self.sweep.subjects(), self.sweep
        return Study(subject, sweep.fixed, self.search, sweep.seeds, sweep.variant)
