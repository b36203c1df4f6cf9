"""The frozen greedy policy that every agent, solver and offline learner produces."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from qforest._core.arrays import Arrays, Flags, Floats, Ints, Records
from qforest._core.exceptions import QForestError
from qforest._core.files import PathLike
from qforest._core.storage import open_qf, write_qf
from qforest.forest.frozen import FrozenForest
from qforest.policy.forms.autoregressive import (
    AutoregressiveDiscreteForm,
    AutoregressiveFactoredForm,
    get_grid_size_error,
)
from qforest.policy.forms.base import PolicyForm
from qforest.policy.forms.joint import JointForm
from qforest.policy.forms.per_item import PerItemForm
from qforest.policy.origin import PolicyOrigin as PolicyOrigin
from qforest.policy.serialization import deserialize_fields, serialize_fields
from qforest.policy.support_bounds import SupportBounds, count_outliers
from qforest.spaces.action_selection import INVALID
from qforest.spaces.actions import ActionSpace, DiscreteActionSpace
from qforest.spaces.batches import check_masks, read_states
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.items import ItemLayout
from qforest.spaces.mask_columns import RowMaskReader, get_mask_column_names
from qforest.spaces.observations import ObservationSpace

_BATCH_ROWS = 4096  # rows per kernel call, which Ctrl-C cannot interrupt
_ALL_ROWS = slice(0, None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A frozen policy that selects the best allowed action, and the first of them in a tie.

    Get one from `agent.policy()`, `qforest.load` or `qforest.fit`.

    Parameters
    ----------
    observations : ObservationSpace
        Converts an observation to a row of features. `observations.names` lists them.
    actions : ActionSpace
        Converts a stored action to the environment's action. `actions.components` lists its scalars, and
        `actions.codes` the joint actions of a discrete space.
    columns : structured array
        The scaling and one-hot encoding that turn features into the forest's input.
    forest : FrozenForest
        Predicts the value of each action, unless `item_layout` or `stage_starts` is set.
    origin : PolicyOrigin
        The algorithm, seed, step count and environment that produced the policy.
    support_bounds : SupportBounds, optional
        Restrict a policy from offline RL to the support of its dataset.
    gap_scale : float
        Multiplies each action gap, to undo the widening by advantage learning. In (0, 1].
    item_layout : ItemLayout, optional
        Selects the per-item form, in which `forest` scores each action from its row of the observation.
    stage_starts : array of int, optional
        Selects the autoregressive form, in which the trees `stage_starts[s]:stage_starts[s + 1]` select discrete
        component s. The final stage predicts the continuous components, or else the state value.
    grid_size : int
        If positive, each continuous component is instead selected by a stage of its own, after the discrete ones,
        from this many evenly spaced levels. It is 0, or from 2 to 1,024 for a factored action space.
    """

    observations: ObservationSpace
    actions: ActionSpace
    columns: Records
    forest: FrozenForest
    origin: PolicyOrigin
    support_bounds: SupportBounds | None = None
    gap_scale: float = 1.0
    item_layout: ItemLayout | None = None
    stage_starts: Ints | None = None
    grid_size: int = 0

    def __post_init__(self) -> None:
        if error := get_grid_size_error(self.actions, self.grid_size):
            raise ValueError(f"{error}.")

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Return the greedy action, as an element of the environment's action space.

        Parameters
        ----------
        observation
            One observation. If it has an `action_mask` entry or `allowed_ACTION` keys, those are obeyed.
        info : mapping, optional
            The environment's info. Its `action_mask` is obeyed too.
        """
        features, allowed = self.observations.read_features(observation), self.read_mask(observation, info)
        return self.actions.decode_action(self.select_action(features, allowed))

    def read_mask(self, observation: Any, info: Mapping[str, Any] | None = None) -> Flags:
        """Return the intersection of the masks in the arguments of `policy(observation, info)`."""
        allowed = self.actions.read_mask(info, observation)
        if type(observation) is np.ndarray or not hasattr(observation, "keys"):
            return allowed
        return self._row_mask_reader.apply_mask(observation, allowed)

    def select_action(self, features: Floats, allowed: Flags) -> Any:
        """Return the greedy action in its stored form, given the results of `read_features` and `read_mask`."""
        stored_action = self._select_action_kernel(features, allowed)
        if type(stored_action) is int and stored_action == INVALID:  # a kernel takes 0.2 us more to return None
            reason = self.observations.get_validation_error(features) or self.actions.get_mask_error(allowed)
            raise QForestError(f"Cannot act: {reason}.")
        return stored_action

    def q_values(self, observation: Any) -> Floats:
        """Return the estimated value of each action, in the order of `actions.codes`.

        It is refused if the joint actions are not enumerated, as for a Box or a Dict.

        Parameters
        ----------
        observation
            One observation. An action mask in it is ignored, in any form: `values` obeys one.
        """
        features, allowed = self.observations.read_features(observation)[None], self.actions.all_allowed[None]
        return self.compute_values(features, allowed)[0]

    def predict(
        self, observations: Any, masks: Any = None, *, all_allowed: bool = False, encoding: str | None = None
    ) -> Any:
        """Return the greedy action for each row: in a list for a Dict or Tuple action space, and else in an array.

        Parameters
        ----------
        observations : path, data frame, array or list
            The path of a table, a data frame, a matrix or a list of observations. A table's `allowed_ACTION` columns
            are obeyed, and so are a dict's `allowed_ACTION` keys and its `action_mask`.
        masks : array, optional
            An action mask for each row.
        all_allowed : bool
            Allow the actions for which a table has no `allowed_ACTION` column. Without it or `masks`, a policy that
            was trained under masks requires those columns.
        encoding : str, optional
            The encoding of a text file.
        """
        features, allowed = self.read_states(observations, masks, all_allowed=all_allowed, encoding=encoding)
        return self.actions.decode_actions(self.select_actions(features, allowed))

    def values(
        self, observations: Any, masks: Any = None, *, all_allowed: bool = False, encoding: str | None = None
    ) -> Floats:
        """Return the value of each action for each row, or −∞ where a mask or the support bounds exclude it.

        It is refused if the joint actions are not enumerated, as for a Box or a Dict.

        Parameters
        ----------
        observations, masks, all_allowed, encoding
            As in `predict`.
        """
        self._check_has_values()
        features, allowed = self.read_states(observations, masks, all_allowed=all_allowed, encoding=encoding)
        return self.compute_values(features, allowed)

    def read_states(
        self, observations: Any, masks: Any = None, *, all_allowed: bool = False, encoding: str | None = None
    ) -> tuple[Floats, Flags]:
        """Return the features and the action mask of each row, for the arguments of `predict`."""
        requires_masks = self.origin.uses_masks and masks is None
        return read_states(
            self.observations, self.actions, observations, masks, requires_masks, all_allowed, encoding,
            self.origin.masked_actions, self.read_mask,
        )  # fmt: skip

    def select_actions(self, features: Floats, allowed: Flags, rows: slice = _ALL_ROWS) -> Any:
        """Return the greedy action, in its stored form, for the slice `rows` of the result of `read_states`.

        The result is an index for each row in a `DiscreteActionSpace`, and else float64 values as [row, component].
        """
        check_masks(self.actions, allowed[rows], range(len(allowed))[rows])
        stored_actions = self.form.allocate_actions(len(features[rows]))
        self._map_rows(self.form.select_actions, features, allowed, rows, stored_actions)
        return stored_actions

    def compute_values(self, features: Floats, allowed: Flags, rows: slice = _ALL_ROWS) -> Floats:
        """Return the action values for the slice `rows` of the result of `read_states`."""
        self._check_has_values()
        values = np.empty(allowed[rows].shape)
        self._map_rows(self.form.compute_values, features, allowed, rows, values)
        return values

    def count_outliers(self, features: Floats) -> dict[str, int]:
        """Return, by feature name, how many rows lie outside the support bounds by more than the bounds' width."""
        counts = count_outliers(self.support_bounds, self.columns, features) if self.support_bounds else {}
        return {self.observations.names[feature]: count for feature, count in counts.items()}

    @functools.cached_property
    def form(self) -> PolicyForm:
        """How the forest's outputs become an action. It compiles its kernels on first use."""
        actions, columns, forest, gap_scale = self.actions, self.columns, self.forest, float(self.gap_scale)
        match actions, self.item_layout, self.stage_starts, self.support_bounds:
            case DiscreteActionSpace() as actions, None, None, bounds:
                return JointForm(actions, columns, forest, bounds, gap_scale)
            case DiscreteActionSpace() as actions, ItemLayout() as layout, None, None:
                return PerItemForm(columns, forest, layout, gap_scale)
            case DiscreteActionSpace() as actions, None, np.ndarray() as stage_starts, None:
                return AutoregressiveDiscreteForm(actions, columns, forest, stage_starts, gap_scale)
            case FactoredActionSpace() as actions, None, np.ndarray() as stage_starts, None:
                return AutoregressiveFactoredForm(actions, columns, forest, stage_starts, self.grid_size)
        raise ValueError(
            "A policy takes at most one of support_bounds, item_layout and stage_starts, "
            "and a FactoredActionSpace requires stage_starts."
        )

    def save(self, path: PathLike) -> None:
        """Write the policy, without training state or observations, to a `.qf` file.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced atomically.
        """
        write_qf(path, *self.serialize())

    def serialize(self) -> tuple[dict[str, Any], Arrays]:
        """Return the header and the arrays of the policy's `.qf` file."""
        return serialize_fields(vars(self))

    @classmethod
    def deserialize(cls, header: Mapping[str, Any], arrays: Arrays) -> Self:
        """Return the policy for a `header` and `arrays` from `open_qf` or `serialize`."""
        return cls(**deserialize_fields(header, arrays))

    def __repr__(self) -> str:
        return f"<Policy from {self.origin.agent}: {self.observations}; {self.actions}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the serialized form, which omits the bound kernels."""
        return self.deserialize, self.serialize()

    @functools.cached_property
    def _select_action_kernel(self) -> Callable[[Floats, Flags], Any]:
        return self.form.select_action

    @functools.cached_property
    def _row_mask_reader(self) -> RowMaskReader:
        return RowMaskReader(get_mask_column_names(self.actions.mask_labels, self.observations.names))

    def _check_has_values(self) -> None:
        if not isinstance(self.actions, DiscreteActionSpace):
            raise QForestError(
                f"q_values and values need enumerated joint actions, and this policy has {self.actions}. "
                "Use policy(observation) or policy.predict(observations) for its actions."
            )

    def _map_rows(
        self, function: Callable[[Floats, Flags, Any], int], features: Floats, allowed: Flags, rows: slice, output: Any
    ) -> None:
        """Call a batch method of `form` on the slice `rows`, which fills `output`. Raise for the first invalid row."""
        shapes = (len(features), len(self.observations.features)), (len(features), len(self.actions.all_allowed))
        if (features.shape, allowed.shape) != shapes:  # kernels do not check bounds
            raise QForestError(f"features and allowed must have shapes {shapes}, got {features.shape, allowed.shape}.")
        row_indices, features, allowed = range(len(features))[rows], features[rows], allowed[rows]
        for start in range(0, len(features), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            batch_features = np.ascontiguousarray(features[batch], np.float64)
            stop = function(batch_features, np.array(allowed[batch], np.bool_, order="C"), output[batch])
            if stop < len(batch_features):
                reason = self.observations.get_validation_error(batch_features[stop])
                raise QForestError(f"In row {row_indices[start + stop]}, {reason}.")


def make_policy_type_error(value: object, expected: str = "a policy") -> QForestError:
    """Return the error for a `value` that is not a policy, with a hint for an agent or a path."""
    hint = "Try .policy()." if hasattr(value, "policy") else "The policy is the first argument."
    if isinstance(value, str | os.PathLike):
        hint = "Open a file with qforest.load."
    return QForestError(f"Expected {expected}, got {value!r}. {hint}")


def load(path: PathLike) -> Policy:
    """Return the policy in a `.qf` file.

    Parameters
    ----------
    path : str or path
        A file from `policy.save` or `agent.save`. Opening it imports and runs nothing that it names.
    """
    with open_qf(path) as (header, arrays):
        return Policy.deserialize(header, arrays)
