"""The checkpoint file of `qforest train`, which is written atomically and never overwrites another run's file."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from qforest._core.exceptions import QForestError
from qforest._core.files import get_file_version, write_unique_file
from qforest._core.storage import encode_qf, write_qf
from qforest.training.persistence import PersistentAgent, serialize_agent


@dataclasses.dataclass(frozen=True)
class DisplayPath:
    """A path that prints as it was typed, and resolves against the working directory at its construction."""

    typed_path: Path
    directory: Path = dataclasses.field(default_factory=Path.cwd)

    def __fspath__(self) -> str:
        return os.fspath(self.directory / self.typed_path.expanduser())

    def __str__(self) -> str:
        return str(self.typed_path)


class CheckpointFile:
    """The file that a run saves to. If another process replaces it, the run continues under an unused name."""

    def __init__(self, destination: DisplayPath, is_resumed_from: bool) -> None:
        self.path = self._destination = destination
        self._saved_steps = 0
        self._is_resumed_from = is_resumed_from
        self._version = get_file_version(destination) if is_resumed_from else None

    def save(self, agent: PersistentAgent) -> None:
        if self._is_owned():
            write_qf(self.path, *serialize_agent(agent))
        else:
            name = write_unique_file(self._destination, encode_qf(*serialize_agent(agent)))
            self.path = DisplayPath(self._destination.typed_path.with_name(name), self._destination.directory)
        self._version, self._saved_steps = get_file_version(self.path), agent.recorder.steps

    def move_to_destination(self, agent: PersistentAgent) -> None:
        """Replace any file at the destination. Only a finished run may do this."""
        if self.path != self._destination or not self._is_owned():
            write_qf(self._destination, *serialize_agent(agent))
            self._remove_file()
            self.path = self._destination

    @contextlib.contextmanager
    def guard_run(self, agent: PersistentAgent, get_command: Callable[[BaseException], list[str]]) -> Iterator[None]:
        """Reserve the file. If the run stops early, add a note to the error with the command that resumes it."""
        initial_steps = agent.recorder.steps
        if not self._is_resumed_from:
            self.save(agent)
        try:
            yield
        except (QForestError, KeyboardInterrupt) as error:
            if self._saved_steps > initial_steps:
                resume_command = shlex.join([*get_command(error), "--resume", str(self.path)])
                error.add_note(f"Saved {self._saved_steps:,} steps in {self.path}. To resume: {resume_command}")
            elif not self._is_resumed_from:
                self._remove_file()
            raise

    def _is_owned(self) -> bool:
        """Return whether the file is still the version that this run wrote or resumed from."""
        return self._version is not None and get_file_version(self.path) == self._version

    def _remove_file(self) -> None:
        if self._is_owned():
            Path(self.path).unlink()
