"""One-step logs on which any policy's value is known. Each builder takes a seed and returns a `Problem`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.datasets import load_digits

CONTEXT_COLUMNS = ["date", "store"]  # confounders that a policy does not take as features
HELD_OUT_ROW_COUNT = 5_000


class Problem(NamedTuple):
    log: pd.DataFrame  # the features, "action" and "reward"
    held_out: pd.DataFrame  # features only
    score_actions: Callable  # maps an action for each row of `held_out` to the policy's value
    behavior_value: float


def sample_indices(rng, probabilities):
    """Draw one column index from each row of `probabilities`."""
    cumulative = probabilities.cumsum(axis=1)
    return (rng.random((len(cumulative), 1)) * cumulative[:, -1:] >= cumulative).sum(axis=1)


def draw_features(seed, row_count, feature_count=5):
    rng = np.random.default_rng(seed)
    return rng, pd.DataFrame(rng.normal(size=(row_count + HELD_OUT_ROW_COUNT, feature_count))).add_prefix("x")


def simulate_log(rng, features, means, propensities=None, draw_rewards=None):
    """Log all but the last rows. The arrays are [row, action]. By default actions are uniform and noise is N(0, 1)."""
    propensities = np.full(means.shape, 1 / means.shape[1]) if propensities is None else propensities
    actions, rows = sample_indices(rng, propensities), np.arange(len(features))
    table = features.assign(action=actions, reward=(draw_rewards or rng.normal)(means[rows, actions]))
    train, test = np.split(rows, [-HELD_OUT_ROW_COUNT])
    behavior_value = (means * propensities)[test].sum(axis=1).mean()
    return Problem(table.iloc[train], features.iloc[test], lambda chosen: means[test, chosen].mean(), behavior_value)


def simulate_binary_log(rng, features, baseline, effect, logit):
    """Action 1 has probability expit(`logit`), and adds `effect` to the mean reward `baseline`."""
    means = np.column_stack([baseline, baseline + effect])
    return simulate_log(rng, features, means, np.column_stack([expit(-logit), expit(logit)]))


def simulate_continuous_log(features, actions, rewards, compute_means):
    """`compute_means(actions)` gives the mean reward of every row."""
    log, held_out = features.assign(action=actions, reward=rewards), features[-HELD_OUT_ROW_COUNT:]

    def score_actions(chosen):
        return compute_means(np.append(actions[:-HELD_OUT_ROW_COUNT], chosen))[-HELD_OUT_ROW_COUNT:].mean()

    return Problem(log[:-HELD_OUT_ROW_COUNT], held_out, score_actions, score_actions(actions[-HELD_OUT_ROW_COUNT:]))


def build_digits(seed):
    """Ten arms, uniform actions and 1,400 rows. The reward is 1 if the arm is the image's label."""
    rng, digits = np.random.default_rng(seed), load_digits(as_frame=True)
    train, test = np.split(rng.permutation(len(digits.data)), [1_400])
    labels, actions = digits.target.to_numpy(), rng.integers(10, size=len(train))
    log = digits.data.iloc[train].assign(action=actions, reward=(actions == labels[train]).astype(float))
    return Problem(log, digits.data.iloc[test], lambda chosen: np.mean(chosen == labels[test]), 0.1)


def build_hillstrom(path, outcome, seed):
    """Half of Kevin Hillstrom's e-mail trial (2008), scored on the other half by inverse propensity weighting."""
    trial = pd.read_csv(path).sample(frac=1, random_state=seed)
    table = trial.drop(columns=["segment", "visit", "conversion", "spend"])
    table = table.assign(action=trial["segment"], reward=trial[outcome])
    log, test = table.iloc[:32_000], table.iloc[32_000:]
    weighted_rewards = (test["reward"] / test.groupby("action")["reward"].transform("size")).to_numpy()

    def score_actions(chosen):
        return weighted_rewards[test["action"].to_numpy() == chosen].sum()

    return Problem(log, test.drop(columns=["action", "reward"]), score_actions, test["reward"].mean())


def build_null(seed, row_count=5_000):
    """No action has an effect, and action 1 is more frequent where the features predict a high reward."""
    rng, x = draw_features(seed, row_count)
    return simulate_binary_log(rng, x, x.x0 + 0.5 * x.x1 + 0.7 * x.x2.abs(), 0.0, x.x0 + 0.8 * (x.x2.abs() - 0.8))


def build_constant_effect(seed, row_count=5_000, z_score=4.5):
    """A three-arm trial. Arm `seed % 3` adds the same amount in every row, sized for an expected `z_score`."""
    rng, x = draw_features(seed, row_count)
    effects = z_score * np.sqrt(1.25 * 6 / row_count) * (np.arange(3) == seed % 3)
    return simulate_log(rng, x, 0.5 * x[["x0"]].to_numpy() + effects)


def build_heterogeneous(seed, row_count=5_000):
    """Three confounded actions: one has a linear effect, and one a threshold effect."""
    rng, x = draw_features(seed, row_count)
    effects = np.column_stack([np.zeros(len(x)), 0.5 * x.x1, np.where(x.x2.abs() > 1, 0.7, -0.4)])
    means = (x.x0 + 0.5 * np.sin(2 * x.x3)).to_numpy()[:, None] + effects
    return simulate_log(rng, x, means, softmax(np.column_stack([np.zeros(len(x)), 0.7 * x.x0, -0.5 * x.x1]), axis=1))


def add_dates(rng, x):
    """Add a date within two years to `x`, and return its day number."""
    days = rng.integers(730, size=len(x))
    x["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D")
    return days


def build_date_trend(seed, row_count=5_000, effect=-0.2):
    """Action 1 adds `effect`, and is rolled out over two years in which the reward rises for other reasons."""
    rng, x = draw_features(seed, row_count)
    days = add_dates(rng, x)
    return simulate_binary_log(rng, x, 0.5 * x.x0 + 2 * days / 730, effect, 4 * (days / 730 - 0.5))


def build_stores(seed, row_count=5_000, effect=-0.2):
    """Action 1 adds `effect`. Of 120 stores, those with a higher mean reward take it more often."""
    rng, x = draw_features(seed, row_count)
    stores, store_means = rng.integers(120, size=len(x)), rng.normal(size=120)
    x["store"] = [f"S{store:03}" for store in stores]
    return simulate_binary_log(rng, x, 0.5 * x.x0 + 0.8 * store_means[stores], effect, store_means[stores])


def build_price(seed, row_count=5_000):
    """A continuous price, to the cent. Demand is linear, so the optimal price is 30 + 12 tanh(x0)."""
    rng, x = draw_features(seed, row_count)
    choke_prices, scales = (60 + 24 * np.tanh(x.x0)).to_numpy(), 8 * np.exp(0.2 * x.x1).to_numpy()
    prices = (28 + 3 * x.x1.to_numpy() + rng.uniform(-18, 18, len(x))).clip(5).round(2)

    def compute_demand(chosen):
        return scales * (1 - chosen / choke_prices).clip(0)

    revenues = prices * rng.poisson(compute_demand(prices))
    return simulate_continuous_log(x, prices, revenues, lambda chosen: chosen * compute_demand(chosen))


def build_sparse(seed, row_count=5_000):
    """Of 50 features, one sets the baseline and two set the effect."""
    rng, x = draw_features(seed, row_count, 50)
    return simulate_binary_log(rng, x, 1.5 * x.x7.abs(), 0.6 * np.sign(x.x3 - 0.5) + 0.3 * x.x20, 0.4 * x.x7)


def build_interaction(seed, row_count=5_000):
    """The effect is the sign of a product, so no linear model finds it."""
    rng, x = draw_features(seed, row_count)
    return simulate_binary_log(rng, x, x.x2 * x.x3 + x.x0, 0.7 * np.sign(x.x0 * x.x1), 0.6 * x.x2)


def build_many_arms(seed, row_count=10_000):
    """Twenty arms, each with a small mean effect and slopes on two features."""
    rng, x = draw_features(seed, row_count)
    return simulate_log(rng, x, x[["x0", "x1"]].to_numpy() @ rng.normal(0, 0.2, (2, 20)) + rng.normal(0, 0.15, 20))


def build_segments(seed, row_count=10_000):
    """A binary reward, whose best action depends on a pair of categories."""
    rng, x = draw_features(seed, row_count, 2)
    regions, plans = rng.integers(6, size=len(x)), rng.integers(3, size=len(x))
    means = expit(rng.normal(0, 0.6, (6, 3, 3))[regions, plans] + 0.5 * x[["x0"]].to_numpy() - 1.5)
    x = x.assign(region=np.array(list("abcdef"))[regions], plan=np.array(["free", "basic", "full"])[plans])
    return simulate_log(rng, x, means, draw_rewards=lambda probabilities: rng.binomial(1, probabilities))


def build_dose(seed, row_count=5_000):
    """A continuous dose that rises with x0, as the baseline falls. The best dose depends on x1."""
    rng, x = draw_features(seed, row_count)
    doses = (50 + 5 * x.x0.to_numpy() + rng.normal(0, 15, len(x))).clip(0)

    def compute_means(chosen):
        return (2 * np.exp(-(((chosen - 50 - 12 * np.tanh(x.x1)) / 20) ** 2)) - x.x0).to_numpy()

    return simulate_continuous_log(x, doses, rng.normal(compute_means(doses)), compute_means)


def build_heavy_tails(seed, row_count=20_000):
    """Nine rewards in ten are 0, and the rest are log-normal."""
    rng, x = draw_features(seed, row_count)
    means = np.exp(0.4 * x[["x0"]].to_numpy() + np.column_stack([0 * x.x1, 0.1 + 0.4 * np.tanh(x.x1), 0.15 + 0 * x.x1]))

    def draw_rewards(expected):
        return 10 * expected * (rng.random(len(x)) < 0.1) * rng.lognormal(-0.5, 1, len(x))

    return simulate_log(rng, x, means, draw_rewards=draw_rewards)


def build_epsilon_greedy(seed, row_count=10_000):
    """Four actions. A mediocre rule selects one, except in a fifth of the rows."""
    rng, x = draw_features(seed, row_count)
    effects = np.column_stack([0 * x.x0, 0.5 * x.x0, 0.5 * x.x1.clip(0) - 0.1, 0.4 * np.cos(2 * x.x2)])
    greedy_actions = np.digitize(x.x0 + x.x3, [-1, 0, 1])
    return simulate_log(rng, x, effects + x[["x3"]].to_numpy(), 0.05 + 0.8 * np.eye(4)[greedy_actions])


def build_rings(seed, row_count=5_000):
    """The best of three actions depends on the distance from the origin."""
    rng, x = draw_features(seed, row_count, 8)
    radii = np.hypot(x.x0, x.x1).to_numpy()[:, None]
    return simulate_log(rng, x, np.exp(-2 * (radii - [0.3, 1.2, 2.1]) ** 2) + np.sin(x[["x2"]].to_numpy()))


def build_weekends(seed, row_count=5_000, effect=0.4):
    """Action 1 is more frequent at weekends, when the reward is higher. Its effect has the sign of x1 - 0.5."""
    rng, x = draw_features(seed, row_count)
    is_weekend = add_dates(rng, x) % 7 >= 5
    return simulate_binary_log(rng, x, x.x0 + 1.5 * is_weekend, effect * np.sign(x.x1 - 0.5), 2.0 * is_weekend - 0.7)


def build_rare_treatment(seed, row_count=10_000):
    """A binary reward and skewed features. About one row in eight is treated, which helps only a band of tenures."""
    rng, x = draw_features(seed, row_count, 6)
    baseline, effect = 0.6 * x.x0 - 0.4 * x.x2 - 0.5, 1.5 * np.exp(-(x.x1**2)) - 0.7 + 0.3 * x.x0
    means, treated = expit(np.column_stack([baseline, baseline + effect])), expit(0.5 * x.x0 - 2)
    x = x.assign(x0=50 * np.exp(x.x0), x1=(12 * np.exp(0.8 * x.x1)).round())
    return simulate_log(rng, x, means, np.column_stack([1 - treated, treated]), functools.partial(rng.binomial, 1))


def build_unequal_arms(seed, row_count=8_000):
    """Four arms with 60%, 25%, 10% and 5% of the rows. Their effects are steps in correlated features."""
    rng, x = draw_features(seed, row_count, 7)
    x = x.assign(x1=0.6 * x.x0 + 0.8 * x.x1, x3=0.6 * x.x2 + 0.8 * x.x3)
    effects = np.column_stack(
        [0 * x.x0, 0.5 * (x.x1 > 0.5) - 0.1, 0.9 * (x.x0 < 0) * (x.x3 > 0) - 0.2, 0.4 * x.x4 - 0.2]
    )
    propensities = np.broadcast_to([0.6, 0.25, 0.1, 0.05], effects.shape)
    return simulate_log(rng, x, effects + np.tanh(x[["x2"]].to_numpy()), propensities)


def build_discounts(seed, row_count=10_000):
    """Eight ordered discounts, of which loyal customers get lower ones. The reward is the margin of a sale, or 0."""
    rng, x = draw_features(seed, row_count)
    levels, loyalty, sensitivity = np.arange(8), x[["x0"]].to_numpy(), 0.8 * expit(2 * x[["x1"]].to_numpy())
    margins, sale_rates = 10.0 - levels, expit(loyalty - 1.5 + sensitivity * levels)
    actions = sample_indices(rng, propensities := softmax(-0.15 * loyalty * levels, axis=1))
    rewards = margins[actions] * rng.binomial(1, sale_rates[np.arange(len(x)), actions])
    log, means = x.assign(action=actions, reward=rewards), (margins * sale_rates)[-HELD_OUT_ROW_COUNT:]
    behavior_value = np.vecdot(means, propensities[-HELD_OUT_ROW_COUNT:]).mean()

    def score_actions(chosen):
        return means[np.arange(len(means)), chosen].mean()

    return Problem(log[:-HELD_OUT_ROW_COUNT], x[-HELD_OUT_ROW_COUNT:], score_actions, behavior_value)


TUNING_BUILDERS = {
    "digits": build_digits,
    "null": build_null,
    "constant effect": build_constant_effect,
    "heterogeneous": build_heterogeneous,
    "date trend": build_date_trend,
    "stores": build_stores,
    "price": build_price,
    "sparse": build_sparse,
    "interaction": build_interaction,
    "many arms": build_many_arms,
    "segments": build_segments,
    "heavy tails": build_heavy_tails,
    "rare treatment": build_rare_treatment,
}
HELD_OUT_BUILDERS = {
    "dose": build_dose,
    "epsilon-greedy": build_epsilon_greedy,
    "rings": build_rings,
    "weekends": build_weekends,
    "unequal arms": build_unequal_arms,
    "discounts": build_discounts,
}
CALIBRATION_BUILDERS = {
    "noise": functools.partial(build_constant_effect, z_score=0),
    "null": build_null,
    "date trend, no effect": functools.partial(build_date_trend, effect=0.0),
    "stores, no effect": functools.partial(build_stores, effect=0.0),
    "constant effect": build_constant_effect,
    "heterogeneous": build_heterogeneous,
    "price": build_price,
    "weekends, no effect": functools.partial(build_weekends, effect=0.0),
    "epsilon-greedy": build_epsilon_greedy,
    "dose": build_dose,
}
