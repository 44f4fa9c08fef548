"""The studies that `scanlens study` knows. This imports nothing heavy, so that --help is quick."""

from typing import NamedTuple

from experiments.cli.shared_flags import StudyFlags
from experiments.hrm.flags import FURTHER_STUDIES, HRM_STUDIES, ConjectureFlags, HrmFlags
from experiments.ioi.flags import IoiFlags
from experiments.rhyme.flags import RhymeFlags


class Entry(NamedTuple):
    """The names that run one suite of studies.

    Attributes:
        flags: All that it takes. Any other study's flag is refused.
        module: Has `run(flags)`, which returns the exit code. It is imported only to run.
    """

    names: tuple[str, ...]
    flags: type[StudyFlags]
    module: str


ENTRIES = (
    Entry(("all", *HRM_STUDIES, *FURTHER_STUDIES), HrmFlags, "experiments.hrm.command"),
    Entry(("conjecture",), ConjectureFlags, "experiments.hrm.conjecture"),
    Entry(("rhyme",), RhymeFlags, "experiments.rhyme.command"),
    Entry(("ioi",), IoiFlags, "experiments.ioi.command"),
)
BY_NAME = {name: entry for entry in ENTRIES for name in entry.names}
