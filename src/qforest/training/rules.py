"""Load a user's rule, a function of `(observation, info)` or a saved policy, and attribute its errors to it."""

import contextlib
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from qforest._core.arrays import Flags
from qforest._core.credentials import redact_message
from qforest._core.exceptions import QForestError, UserCodeError
from qforest.envs.loading import is_python_file, load_object
from qforest.policy import load
from qforest.spaces.actions import ActionSpace
from qforest.spaces.observations import Feature, ObservationSpace

type PolicyFunction = Callable[[Any, Any], Any]

_MAX_NOTE_LENGTH = 400


def load_rule(source: str, state_name: str = "observation") -> PolicyFunction:
    """Return the function `path/file.py:name` or `module:name`, or else the policy in the `.qf` file `source`."""
    if is_python_file(source):
        raise QForestError(f"Name the rule in the file, as in {source}:my_rule.")
    if not is_function_source(source):
        return load(source)
    try:
        rule = load_object(source)
    except QForestError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"Loading {source} raised {type(error).__name__}: {error}") from error
    check_rule_signature(rule, source, state_name)
    return rule


def load_baselines(sources: Sequence[str]) -> dict[str, PolicyFunction]:
    """Return the rule for each of `sources`, by its label, or by its whole source if two have the same label."""
    labels = list(map(get_source_label, sources))
    return dict(zip(labels if len(set(labels)) == len(labels) else sources, map(load_rule, sources), strict=True))


def is_function_source(source: str) -> bool:
    """Return whether `source` has the form `location:name`."""
    return ":" in source and source.rpartition(":")[2].isidentifier()


def check_rule_signature(rule: Any, name: str, state_name: str = "observation") -> None:
    """Raise QForestError unless `rule` can be called with a `state_name` and an info, and is not a class."""
    try:
        with contextlib.suppress(TypeError):
            inspect.signature(rule).bind("observation", "info")
            if not isinstance(rule, type):
                return
    except ValueError:  # a compiled function has no signature
        return
    is_env_class = isinstance(rule, type) and issubclass(rule, gymnasium.Env)
    hint = " It is an environment, which is a separate argument." * is_env_class
    raise QForestError(f"{name} is not a function of ({state_name}, info).{hint}")


def get_source_label(source: str) -> str:
    """Return `source` without the directory of its file. Labels determine seeds, which must not depend on that."""
    location, _, attribute = source.rpartition(":")
    if is_python_file(location):
        return f"{Path(location).name}:{attribute}"
    return Path(source).name if source.lower().endswith(".qf") else source


def get_callable_name(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)


@dataclasses.dataclass(frozen=True)
class CheckedRule:
    """A rule whose exceptions, and whose actions outside the space or the mask, raise a QForestError that names it.

    Parameters
    ----------
    function : callable
        The rule, a function of `(observation, info)`.
    actions : ActionSpace or None
        The environment's actions. With None, for a space that qforest does not support, actions are not validated.
    observations : ObservationSpace or None
        The environment's observations, by whose feature names an error describes the state.
    """

    function: PolicyFunction
    actions: ActionSpace | None
    observations: ObservationSpace | None

    def __call__(self, observation: Any, info: Any) -> Any:
        """Return the rule's action, as an element of the action space."""
        if self.actions is None:
            return self._call_function(observation, info)
        return self.actions.decode_action(self.select_stored_action(observation, info))

    def select_stored_action(self, observation: Any, info: Any, allowed: Flags | None = None) -> Any:
        """Return the rule's action in the stored form of `actions`. By default, `info` has the mask `allowed`."""
        actions = self.actions
        assert actions is not None
        if allowed is None:
            allowed = actions.read_mask(info) if len(actions.all_allowed) else actions.all_allowed
        action = self._call_function(observation, info)
        try:
            stored_action = actions.encode_action(action)
        except QForestError as error:
            raise self._make_action_error(f"an action outside the action space. {error}", observation) from None
        if allowed is not actions.all_allowed and (label := actions.find_masked_label(stored_action, allowed)):
            actions.check_mask(allowed)  # an empty mask is the environment's error
            raise self._make_action_error(f"{label}, which the action mask forbids.", observation)
        return stored_action

    def _call_function(self, observation: Any, info: Any) -> Any:
        try:
            return self.function(observation, info)
        except (Exception, SystemExit) as error:
            message = f"The rule {get_callable_name(self.function)} raised {type(error).__name__}: {error}"
            raise self._add_observation_note(UserCodeError(message), observation) from error

    def _make_action_error(self, reason: str, observation: Any) -> QForestError:
        """Return an error with the location of the function's definition, since an invalid action has no traceback."""
        code = getattr(getattr(self.function, "func", self.function), "__code__", None)
        location = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
        message = f"The rule {get_callable_name(self.function)}{location} returned {reason}"
        return self._add_observation_note(QForestError(redact_message(message)), observation)

    def _add_observation_note(self, error: QForestError, observation: Any) -> QForestError:
        """Return `error` with a note. In the message, the note would keep `compare` from grouping equal failures."""
        note = f"The observation was {observation!r:.{_MAX_NOTE_LENGTH}}"
        if space := self.observations:
            with contextlib.suppress(QForestError):  # the observation may not fit its space
                pairs = map(_format_feature, space.features, space.read_features(observation).tolist(), strict=True)
                note += f"\nIts features are {textwrap.shorten(', '.join(pairs), _MAX_NOTE_LENGTH)}"
        error.add_note(redact_message(note))
        return error


def _format_feature(feature: Feature, value: float) -> str:
    decoded = feature.decode_value(value)
    return f"{feature.name}={decoded if isinstance(decoded, str) else format(decoded, 'g')}"
