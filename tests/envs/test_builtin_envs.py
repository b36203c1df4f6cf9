import itertools
import math
import re
import sys

import gymnasium
import pytest
import scipy.stats
from gymnasium.utils.env_checker import check_env

import qforest
from qforest.envs import admission, dispatch, hvac, inventory, maintenance, pricing, replenishment, staffing
from qforest.envs.loading import make_env


@pytest.mark.filterwarnings("ignore:.*infinity", "ignore:.*normalized space")
@pytest.mark.parametrize(
    "name", ["Inventory", "Maintenance", "Admission", "Pricing", "Dispatch", "Replenishment", "HVAC", "Staffing"]
)
def test_the_environment_passes_gymnasiums_env_checker(name):
    arguments = {"machine_count": 1} if name == "Dispatch" else {}  # the checker ignores masks
    check_env(gymnasium.make(f"qforest/{name}-v0", **arguments).unwrapped)


@pytest.mark.parametrize(
    ("name", "module", "episodes", "seed", "full_mean", "first_tenth_mean"),
    [
        ("Inventory", inventory, 2_000, 0, "-563.8", "-561.965"),
        ("Maintenance", maintenance, 2_000, 0, "-55637.2", "-56363.337"),
        ("Dispatch", dispatch, 100, 7_000_000, "-319.32", "-333.811"),
        ("Replenishment", replenishment, 100, 7_000_000, "-1775.88", "-1697.140"),
        ("HVAC", hvac, 100, 7_000_000, "-17.74", "-20.829"),
    ],
)
def test_the_reference_policy_has_its_recorded_mean_return(
    name, module, episodes, seed, full_mean, first_tenth_mean, is_thorough
):
    episodes, expected = (episodes, full_mean) if is_thorough else (episodes // 10, first_tenth_mean)
    result = qforest.evaluate(module.reference_policy, f"qforest/{name}-v0", episodes, seed, baselines=False)
    assert f"{result.mean:.{len(expected.partition('.')[2])}f}" == expected


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Dispatch", {"machine_count": 0}, "machine_count must be an integer >= 1, got 0"),
        ("Dispatch", {"load": math.nan}, "load must be a finite number > 0, got nan"),
        ("Replenishment", {"product_count": 2.5}, "product_count must be an integer >= 1, got 2.5"),
        ("Replenishment", {"level_count": 14}, "level_count must be an integer in [2, 13], got 14"),
        ("HVAC", {"comfort_weight": "high"}, "comfort_weight must be a finite number > 0, got 'high'"),
    ],
)
def test_an_invalid_argument_is_rejected(name, arguments, message):
    with pytest.raises(qforest.QForestError, match=re.escape(message)):
        make_env(f"qforest/{name}-v0", **arguments)


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("Dispatch", -1),
        ("Replenishment", [0, 0, 0, 0, 4]),
        ("Replenishment", [1]),
        ("HVAC", [math.nan]),
        ("Staffing", 5),
    ],
)
def test_an_invalid_action_is_rejected(name, action):
    env = gymnasium.make(f"qforest/{name}-v0").unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action must"):
        env.step(action)


def test_the_staffing_service_level_matches_the_erlang_c_formula(monkeypatch):
    rate, agent_count = 2.0, 11
    monkeypatch.setattr(staffing.Staffing, "_compute_arrival_rate", lambda _: rate)
    env, load = staffing.Staffing(), rate * staffing.MEAN_HANDLE_MINUTES
    env.reset(seed=0)
    *_, info = [env.step(agent_count) for _ in range(600)][-1]
    blocking = scipy.stats.poisson.pmf(agent_count, load) / scipy.stats.poisson.cdf(agent_count, load)  # Erlang B
    delay = blocking / (1 - load / agent_count * (1 - blocking))
    late = delay * math.exp(-(agent_count - load) * staffing.MAX_WAIT_MINUTES / staffing.MEAN_HANDLE_MINUTES)
    assert info["service_level"] == pytest.approx(1 - late, abs=0.025)


def test_a_mujoco_environment_names_the_missing_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(qforest.QForestError, match=re.escape('pip install "qforest[mujoco]"')):
        make_env("Hopper-v5")


def test_never_ordering_loses_all_demand_beyond_the_initial_stock():
    """Mean total demand is 400 units and mean initial stock is 12, whose holding cost is about 8."""
    result = qforest.evaluate(lambda observation, info: 0, "qforest/Inventory-v0", 500, baselines=False)
    assert result.mean == pytest.approx(-9 * (400 - 12) - 8, rel=0.01)


def test_the_admission_reference_policy_is_optimal_for_gamma_near_one():
    rows = [
        (
            (free, priority),
            accept,
            scipy.stats.binom.pmf(finished, 10 - free + served, 0.06) / 4,
            (free - served + finished, arrival),
            served * 2**priority,
        )
        for free, priority, accept, arrival in itertools.product(range(11), range(4), (0, 1), range(4))
        for served in [int(accept and free > 0)]
        for finished in range(11 - free + served)
    ]
    mdp = qforest.FiniteMDP.from_transitions(rows)
    solution = qforest.solve(mdp, gamma=0.9999, method="policy-iteration")
    for state, action in zip(mdp.states.names, solution.actions, strict=True):
        assert state[0] == 0 or mdp.actions.names[action] == admission.reference_policy(state)


def test_the_pricing_reference_policy_attains_the_optimal_value():
    rows = [
        (
            (units, days),
            price,
            probability if sold else 1 - probability,
            (units - sold, days - 1) if units > sold and days > 1 else "over",
            sold * price,
        )
        for units, days, price, sold in itertools.product(range(1, 16), range(1, 51), range(1, 31), (0, 1))
        for probability in [math.exp(-((price / 14) ** 2))]
    ]
    optimum = qforest.solve(qforest.FiniteMDP.from_transitions(rows, start=(15, 50), terminal="over")).start_value
    result = qforest.evaluate(pricing.reference_policy, "qforest/Pricing-v0", 2_000, baselines=False)
    assert result.mean == pytest.approx(optimum, rel=0.01)
