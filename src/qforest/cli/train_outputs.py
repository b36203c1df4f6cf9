"""What `qforest train` writes and prints about a run: its CSV file, its plot and its closing summary."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qforest._core.progress import track_phase
from qforest.agents.base import Agent
from qforest.envs.vector import open_single_env
from qforest.policy import Policy
from qforest.training.checkpoints import CheckpointFile, DisplayPath
from qforest.training.evaluation import evaluate
from qforest.training.evaluation.periodic import EvaluationCallback
from qforest.training.evaluation.result import Evaluation
from qforest.training.rules import PolicyFunction
from qforest.training.selection import has_training_return_fallen
from qforest.training.trend import estimate_trend


@dataclasses.dataclass
class RunOutputs:
    """The outputs of a run of `agent`. `evaluation` is set once the final evaluation has finished."""

    agent: Agent[Any]
    title: str
    checkpoint: CheckpointFile
    csv_path: DisplayPath | None
    plot_path: DisplayPath | None
    tensorboard_directory: Path | None
    periodic: EvaluationCallback | None
    evaluation: Evaluation | None = None

    @functools.cached_property
    def policy(self) -> Policy:
        """The saved policy. Read it only after training has stopped."""
        return self.agent.policy()

    @property
    def policy_steps(self) -> int:
        return self.policy.origin.steps

    @property
    def file_names(self) -> list[str]:
        return [str(path) for path in (self.csv_path, self.plot_path) if path]

    def evaluate_policy(self, episodes: int | None, rules: Mapping[str, PolicyFunction], keys: Sequence[str]) -> None:
        """Run the final evaluation, with `rules` as baselines and `keys` as metrics."""
        with open_single_env(self.agent.env) as env:
            self.evaluation = evaluate(self.policy, env, episodes, baselines=rules, metrics=keys)

    def write_files(self) -> None:
        with track_phase(f"Writing {' and '.join(self.file_names)}"):
            if self.csv_path:
                self.agent.history.write_csv(self.csv_path)
            if self.plot_path:
                from qforest.training.learning_curve import save_learning_curve

                save_learning_curve(self.agent.history, self.title, self.plot_path, self.evaluation, self.policy_steps)

    @contextlib.contextmanager
    def write_files_on_interrupt(self) -> Iterator[None]:
        """Write the files if Ctrl-C ends the block after at least one training step."""
        initial_steps = self.agent.steps
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self.file_names and self.agent.steps > initial_steps:
                self.write_files()
                interrupt.add_note(f"Wrote {' and '.join(self.file_names)}.")
            raise

    def describe_training(self, seconds: float) -> Iterator[str]:
        """Yield the lines that precede the final evaluation."""
        yield f"Trained for {self.agent.steps:,} steps and {self.agent.episodes:,} episodes ({seconds:.1f} s)."
        yield from self._describe_selection()
        if self.policy.item_layout is not None:
            yield "One model scores each action from its own row of the observation."

    def describe_result(self) -> str:
        """Return the closing text: the final evaluation, the saved files and the trend."""
        paths = filter(None, [self.checkpoint.path, *self.file_names, self.tensorboard_directory])
        parts = self.evaluation, f"Saved {', '.join(map(str, paths))}", self._describe_trend()
        return "\n".join(map(str, filter(None, parts)))

    def to_json(self, seconds: float) -> dict[str, Any]:
        """Return the object that `--json` prints, for a run that trained for `seconds`."""
        agent, trend = self.agent, estimate_trend(self.agent.history, self.agent.steps)
        has_target = self.periodic and self.periodic.target_return is not None
        return {
            "path": str(self.checkpoint.path),
            "agent": agent.name,
            "seed": agent.seed,
            "steps": agent.steps,
            "seconds": seconds,
            "uses_action_features": self.policy.item_layout is not None,
            "evaluation": self.evaluation and self.evaluation.to_json(),
            "periodic_evaluations": [evaluation.to_json() for evaluation in agent.history.evaluations],
            "policy_steps": self.policy_steps,
            "reached_target": self.periodic.has_reached_target if self.periodic and has_target else None,
            "trend": trend and trend.to_json(),
        }

    def _describe_selection(self) -> Iterator[str]:
        """Yield a sentence on the target return, and one on a saved policy that is not the last."""
        if not self.periodic:
            return
        if (target := self.periodic.target_return) is not None:
            if self.periodic.has_reached_target:
                yield f"Stopped early: episodes on new seeds confirmed the target return of {target:,g}."
            elif count := len(self.agent.history.evaluations):
                yield f"No evaluation during training confirmed the target return of {target:,g}. There were {count}."
            else:
                yield f"The run was too short for an evaluation, so the target return of {target:,g} was not tested."
            if not self.periodic.has_reached_target and self.periodic.step_fraction < 1:
                yield "A higher --eval-fraction confirms a target in fewer training steps."
        if self.policy_steps < self.agent.steps:
            sentences = [f"The saved policy is from step {self.policy_steps:,}."]
            if has_training_return_fallen(self.agent.history, self.policy_steps):
                sentences.append("The training return has fallen since.")
            if leads := self.periodic.confirmation:
                episodes = f"{len(leads.values):,} new episode{'s' * (len(leads.values) > 1)}"
                sentences.append(f"Its mean lead over the latest policy was {leads.mean:,.4g} on {episodes}.")
            yield " ".join(sentences)

    def _describe_trend(self) -> str:
        trend = estimate_trend(self.agent.history, self.agent.steps)
        if trend is None:
            return "The run was too short to tell whether the return was still rising."
        return str(trend) + " To train further, use --resume." * (trend.direction == "rising")
