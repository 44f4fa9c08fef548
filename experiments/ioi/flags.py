"""The flags of the study of indirect objects. This imports nothing heavy."""

import dataclasses

from experiments.cli.shared_flags import StudyFlags


@dataclasses.dataclass(frozen=True, kw_only=True)
class IoiFlags(StudyFlags):
    """The flags of the study of indirect objects."""

    masks: bool = False
    """For ioi: also learn two masks of the edges, which takes longer than all the rest."""

    def conflict(self) -> str | None:
        if self.data is not None:
            return "--data does not apply to study ioi, which makes its prompts. See circuit."
        return super().conflict()
