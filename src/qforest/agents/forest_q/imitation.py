"""Fit ForestQ's prior to a rule's actions in the states that the agent visits (DAgger; Ross et al., 2011)."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record
from qforest._core.jit import kernel
from qforest.agents.forest_q.autoregressive import AutoregressiveQFunction
from qforest.agents.forest_q.codec import LevelCodec, mask_levels, read_action
from qforest.agents.forest_q.discrete import DiscreteQFunction
from qforest.agents.forest_q.state import ForestQState
from qforest.forest.softmax import fit_softmax
from qforest.policy.forms.autoregressive import encode_level
from qforest.spaces.columns import encode_rows
from qforest.training.rules import CheckedRule

IMITATION_STEPS = 5_000
_FIT_SAMPLE_COUNTS = frozenset(
    IMITATION_STEPS >> shift for shift in range(6)
)  # the columns are calibrated by the first


class LabeledState(NamedTuple):
    features: Floats
    mask: Flags
    action: Any  # the rule's, in its stored form


@dataclasses.dataclass
class Imitation:
    """An imitation in progress. It is not saved, because a file never names code to run."""

    rule: CheckedRule
    samples: list[LabeledState] = dataclasses.field(default_factory=list)

    @property
    def is_fit_due(self) -> bool:
        return len(self.samples) in _FIT_SAMPLE_COUNTS

    @property
    def is_finished(self) -> bool:
        return len(self.samples) >= IMITATION_STEPS

    def fit_priors(self, state: ForestQState) -> ForestQState:
        """Return `state` with new priors, which are fitted to all samples."""
        features, masks, actions = map(np.array, zip(*self.samples, strict=True))
        x = np.zeros((len(features), state.buffer.rows.x.shape[1]), np.float32)
        x[:, : len(state.buffer.columns)] = encode_rows(state.buffer.columns, features)
        state = attach_priors(state)
        if isinstance(q := state.q_function, AutoregressiveQFunction):
            vectors = actions.reshape(len(x), -1).astype(np.float64)
            levels = np.zeros((len(x), len(q.codec.sizes)), np.int64)
            for index, stage in enumerate(q.stages.states[:-1]):  # each stage sees the rule's earlier levels
                allowed = np.zeros((len(x), q.codec.sizes[index]), np.bool_)
                _label_stage(q.codec, index, masks, vectors, levels, allowed, x[:, stage.level_column])
                _fit_prior(stage.q, x, allowed, levels[:, index], state.stream)
        elif isinstance(q, DiscreteQFunction):
            _fit_prior(q, x, masks, actions, state.stream)
        return state


def attach_priors(state: ForestQState) -> ForestQState:
    """Return `state` with uniform priors. Their weight is 1 until the first training update sets it."""
    state.prior_weight[0] = state.prior_weight[0] or 1.0
    return state._replace(q_function=state.q_function.attach_priors(state.prior_weight))


def _fit_prior(q: DiscreteQFunction, x: Floats, allowed: Flags, labels: Ints, stream: Record) -> None:
    inputs = q.head.compute_inputs(x)[..., : len(q.relevance.feature_indices)]
    fit_softmax(q.prior.forest, inputs, allowed, labels, stream)


@kernel
def _label_stage(
    codec: LevelCodec, stage: int, masks: Flags, actions: Floats, levels: Ints, allowed: Flags, level_column: Floats
) -> None:
    """For each sample, write the `levels` of its action, and a stage's `allowed` levels and `level_column`."""
    for sample in range(len(actions)):
        read_action(codec, actions[sample], levels[sample])
        mask_levels(codec, masks[sample], levels[sample], stage, allowed[sample])
        level_column[sample] = encode_level(levels[sample, stage], codec.sizes[stage])
