"""Golden files: one small `.qf` file of each kind, with its expected outputs, in a directory for each format.

They must never change. `python -m tests.stored.golden_files` adds those that the current format lacks.
"""

import json
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import polars as pl
from gymnasium import spaces

import qforest
from qforest._core.storage import FORMAT_VERSION
from qforest.agents.registry import AGENTS, get_agent_type
from qforest.spaces.factored import FactoredActionSpace
from tests.offline.logs import OFFER_COLUMNS, make_offer_log
from tests.policy.random_policies import POLICY_KINDS, make_random_policy, sample_states
from tests.problems import ContextualBanditEnv, EdgeCaseEnv

STORED_DIRECTORY = Path(__file__).parent
STORED_PATHS = sorted(STORED_DIRECTORY.glob("format-*/*.qf"))

_ROW_COUNT = 16


def read_expected_outputs(path):
    return json.loads(path.with_suffix(".json").read_text())


def compute_outputs(policy, rows):
    """Return the `actions` and `values` at `rows`, or for a factored space the actions' `components`."""
    if isinstance(policy.actions, FactoredActionSpace):
        return {"components": policy.select_actions(*policy.read_states(rows)).tolist()}
    return {"actions": policy.predict(rows).tolist(), "values": policy.values(rows).tolist()}


def _sample_feature_rows(policy, env):
    env, rows = gymnasium.make(env) if isinstance(env, str) else env, []
    env.action_space.seed(0)
    for seed in range(_ROW_COUNT):
        observation, info = env.reset(seed=seed)
        for _ in range(0 if isinstance(env, EdgeCaseEnv | ContextualBanditEnv) else seed):
            next_observation, _, *done_flags, info = env.step(env.action_space.sample(info.get("action_mask")))
            if any(done_flags):
                break
            observation = next_observation
        rows.append(policy.observations.read_features(observation))
    return np.array(rows)


def _train_agent(name, env, steps, **settings):
    agent = get_agent_type(name)(env, seed=0, **settings).learn(steps)
    return agent, _sample_feature_rows(agent.policy(), env)


def _train_policy(env):
    agent, rows = _train_agent("forest-q", env, 600, trees=3)
    return agent.policy(), rows


def _solve_policy():
    policy = qforest.solve("FrozenLake-v1", gamma=0.9).policy()
    return policy, _sample_feature_rows(policy, "FrozenLake-v1")


def _distill_rules():
    policy, rows = _train_policy(EdgeCaseEnv())
    return qforest.explain(policy, EdgeCaseEnv(), max_rules=4, episodes=5).rules, rows


def _fit_policy(log, expects_cloning):
    with (
        mock.patch("qforest.offline.nuisances.outcome._MAX_ROUNDS", 2),
        mock.patch("qforest.offline.behavior_cloning._TREE_COUNT", 2),
    ):
        policy = qforest.fit(log, **OFFER_COLUMNS)
    assert policy.report.imitates == expects_cloning
    assert expects_cloning or len(policy.support_bounds.projections)
    return policy, policy.observations.read_batch(log[:_ROW_COUNT])


def _generate_golden_models():
    yield "forest-q-agent", _train_agent("forest-q", "qforest/Maintenance-v0", 350, trees=3)
    yield "rl-orf-agent", _train_agent("rl-orf", "CartPole-v1", 150, trees=2, eta=128, expand_at=3)
    for name in AGENTS.keys() - {"forest-q", "rl-orf"}:
        yield f"{name}-agent", _train_agent(name, "qforest/MaximisationBias-v0", 100)
    yield "forest-q-policy", _train_policy(EdgeCaseEnv())
    bandit = ContextualBanditEnv(spaces.Box(0, 1, (2,)), spaces.MultiBinary(2), lambda x: x > 0.5)
    yield "joint-actions", _train_policy(bandit)
    yield "set-point-agent", _train_agent("forest-q", "qforest/HVAC-v0", 300, trees=1)
    yield "components-agent", _train_agent("forest-q", "qforest/Replenishment-v0", 200, trees=1)
    yield "per-item-agent", _train_agent("forest-q", "qforest/Dispatch-v0", 200, trees=3)
    for kind in ("per-item", "enumerated", "box", "mixed", "mixed-grid"):
        policy = make_random_policy(*POLICY_KINDS[kind])
        yield f"{kind}-policy", (policy, sample_states(policy, _ROW_COUNT)[0])
    yield "solved", _solve_policy()
    yield "rules", _distill_rules()
    log = make_offer_log(row_count=1_500)
    yield "fitted", _fit_policy(log.filter((pl.col("offer") != "coupon") | (pl.col("channel") == "web")), False)
    uninformative_log = log.with_columns(offer=(pl.col("size") * 3).floor() * 5, profit=pl.col("profit").reverse())
    yield "imitation", _fit_policy(uninformative_log, True)


def main():
    for name, (model, rows) in _generate_golden_models():
        if (path := STORED_DIRECTORY / f"format-{FORMAT_VERSION}" / f"{name}.qf").exists():
            continue
        path.parent.mkdir(exist_ok=True)
        model.save(path)
        is_agent = isinstance(model, qforest.Agent)
        policy = model.policy() if is_agent else model
        expected = {"features": policy.observations.names, "rows": rows.tolist()}
        expected |= compute_outputs(policy, rows)
        if is_agent:
            training = {"steps": model.steps, "episodes": model.episodes, "total": model.history.returns.sum()}
            expected["training"] = training | {"settings": vars(model.settings)}
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
        path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
