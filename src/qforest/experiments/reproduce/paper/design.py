"""The designs of Min and Elliott's three experiments. Hyperparameters are explicit, so defaults do not affect them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qforest.experiments.execution.serialization import SerializedObject
from qforest.experiments.parsing import parse_envs
from qforest.experiments.reproduce.paper.rewards import PaperRewards
from qforest.experiments.specs import AgentSpec, RunConfig, SeriesSpec

N_EPISODES, N_RESTARTS, WINDOW = 1_000, 100, 100
TESTED_EPISODES = 300, 1_000

RL_ORF = {
    "gamma": 1.0,
    "epsilon_start": 0.5,
    "epsilon_decay": 0.99,
    "epsilon": 0.01,
    "replay_capacity": 10_000,
    "batch_size": 32,
    "expand_at": 100,
    "min_gain": 0.05,
    "min_gain_decay": 0.999,
    "max_depth": 40,
    "phi": 0.001,
    "replacement_scale": 1000.0,
    "oob_error": "relative",
    "initial_value": 0.0,
    "memory_mb": 8192,  # the paper has no limit. Memory is allocated only as the trees grow
}
# Where the authors' public DQN script for a problem differs from `preset=paper`.
BLACKJACK_DQN = {
    "exploration_initial_eps": 0.05,
    "exploration_final_eps": 0.05,
    "buffer_size": 100,
    "train_at_episode_end": False,
}
LUNAR_LANDER_DQN = {"gamma": 0.9, "optimizer": "rmsprop", "exploration_final_eps": 0.1, "train_at_episode_end": False}


class ExperimentArm(NamedTuple):
    label: str
    agent: str
    settings: Mapping[str, Any]


def make_dqn_arm(width: int, learning_rate: float, **overrides: Any) -> ExperimentArm:
    settings = {"preset": "paper", "width": width, "learning_rate": learning_rate, **overrides}
    return ExperimentArm(f"DQN {width}×{width}, α {learning_rate}", "dqn", settings)


def make_dqn_grid(**overrides: Any) -> list[ExperimentArm]:
    return [make_dqn_arm(width, rate, **overrides) for width in (32, 64, 128) for rate in (0.01, 0.005, 0.001)]


def make_rl_orf_arm(eta: int, trees: int = 100, max_trees: int = 200) -> ExperimentArm:
    size = f"{trees} to {max_trees}" if max_trees > trees else trees
    return ExperimentArm(
        f"RL-ORF η {eta}, {size} trees", "rl-orf", RL_ORF | {"eta": eta, "trees": trees, "max_trees": max_trees}
    )


def make_rl_orf_grid(*etas: int) -> list[ExperimentArm]:
    return [make_rl_orf_arm(eta, *sizes) for eta in etas for sizes in ((100, 200), (200, 200), (100, 100))]


FOREST_Q = ExperimentArm("ForestQ", "forest-q", {})
# A score includes the cost of exploration, and by episode 300 the paper's agents have ε near 0.
LOW_EXPLORATION = ExperimentArm(
    "ForestQ, exploring less", "forest-q", {"epsilon": 0.01, "epsilon_steps": 300, "persistence": 0}
)
Q_LEARNING = ExperimentArm(
    "Tabular Q-learning",
    "q-learning",
    # The paper's discount and exploration: a decay of 0.99 per episode halves ε in 69 episodes.
    {"gamma": 1.0, "epsilon_start": 0.5, "epsilon": 0.01, "epsilon_decay": "exponential", "epsilon_episodes": 69},
)
LITERAL_REPLACEMENT = ExperimentArm(
    "RL-ORF, line 21 as printed", "rl-orf", {**make_rl_orf_arm(256).settings, "replacement_scale": 1.0}
)
LITERAL_OOB_ERROR = ExperimentArm(
    "RL-ORF, line 21 and Algorithm 5 as printed", "rl-orf", {**LITERAL_REPLACEMENT.settings, "oob_error": "mistakes"}
)
UNEXPANDED_ARM = make_rl_orf_arm(256, 200, 200)
CARTPOLE_DQN = make_dqn_arm(128, 0.005)


@dataclasses.dataclass(frozen=True)
class RunSize:
    episode_count: int
    restart_count: int  # of each arm that is not in `arms_by_restart_count`
    arms_by_restart_count: Mapping[int, Sequence[ExperimentArm]] = dataclasses.field(default_factory=dict)

    def get_restart_count(self, arm: ExperimentArm) -> int:
        return next((count for count, arms in self.arms_by_restart_count.items() if arm in arms), self.restart_count)


@dataclasses.dataclass(frozen=True)
class ExperimentDesign:
    title: str
    env: str
    ranges: Sequence[tuple[float, float]]  # of RL-ORF's thresholds, one for each feature
    rl_orf_arm: ExperimentArm  # the two arms that the paper compares
    dqn_arm: ExperimentArm
    extra_arms: Sequence[ExperimentArm]  # not in the paper, and plotted with those two
    sizes: Mapping[str, RunSize]
    rl_orf_grid: Sequence[ExperimentArm] = ()  # all the settings that the paper tried
    dqn_grid: Sequence[ExperimentArm] = ()
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    failure_reward: float | None = None

    @property
    def arms(self) -> list[ExperimentArm]:
        return [*(self.rl_orf_grid or [self.rl_orf_arm]), *(self.dqn_grid or [self.dqn_arm]), *self.extra_arms]

    def make_series(self, size: RunSize, seed: int) -> list[SeriesSpec]:
        (env_factory,) = parse_envs(self.env, self.arguments)
        config = RunConfig(steps=None, episodes=size.episode_count, eval_episodes=0, seed=seed)
        return [
            SeriesSpec(env_factory, self._make_agent_spec(arm), config, size.get_restart_count(arm))
            for arm in self.arms
        ]

    def _make_agent_spec(self, arm: ExperimentArm) -> AgentSpec:
        """Return the spec of `arm`. Only the paper's two agents train on shaped rewards."""
        if arm.agent not in ("rl-orf", "dqn"):
            return AgentSpec(*arm)
        settings = {**arm.settings, "ranges": self.ranges} if arm.agent == "rl-orf" else arm.settings
        reward_wrapper = SerializedObject.from_object(
            functools.partial(PaperRewards, failure_reward=self.failure_reward)
        )
        return AgentSpec(arm.label, arm.agent, settings, reward_wrapper=reward_wrapper)


BLACKJACK = ExperimentDesign(
    "Blackjack",
    "Blackjack-v1",
    arguments={"sab": False, "natural": False},  # the rules of the paper's Blackjack-v0
    ranges=((1, 32), (1, 11), (0, 1)),
    rl_orf_arm=make_rl_orf_arm(32),
    dqn_arm=make_dqn_arm(32, 0.01, **BLACKJACK_DQN),
    extra_arms=[FOREST_Q, LOW_EXPLORATION, Q_LEARNING],
    rl_orf_grid=make_rl_orf_grid(32, 64, 128),
    dqn_grid=make_dqn_grid(**BLACKJACK_DQN),
    sizes={"quick": RunSize(N_EPISODES, 5), "full": RunSize(N_EPISODES, N_RESTARTS)},
)

CARTPOLE = ExperimentDesign(
    "CartPole",
    "CartPole-v1",
    ranges=((-4.8, 4.8), (-1, 1), (-0.418, 0.418), (-1, 1)),
    failure_reward=-1000.0,
    rl_orf_arm=make_rl_orf_arm(256),
    dqn_arm=CARTPOLE_DQN,
    extra_arms=[FOREST_Q, LOW_EXPLORATION, LITERAL_REPLACEMENT, LITERAL_OOB_ERROR],
    rl_orf_grid=make_rl_orf_grid(256, 512, 1024),
    dqn_grid=make_dqn_grid(),
    sizes={
        "quick": RunSize(120, 1, {3: [make_rl_orf_arm(256), UNEXPANDED_ARM, CARTPOLE_DQN, FOREST_Q]}),
        "full": RunSize(
            N_EPISODES, 3, {N_RESTARTS: make_rl_orf_grid(256), 30: [CARTPOLE_DQN, FOREST_Q], 10: [LOW_EXPLORATION]}
        ),
    },
)

LUNAR_LANDER = ExperimentDesign(
    "LunarLander",
    "LunarLander-v3",
    ranges=((-1.1, 1.1), (-1.1, 1.1), (-1.5, 1.5), (-1.5, 1.5), (-2.1, 2.1), (-3.1, 3.1), (0, 1), (0, 1)),
    rl_orf_arm=make_rl_orf_arm(256),
    dqn_arm=make_dqn_arm(32, 0.005, **LUNAR_LANDER_DQN),
    extra_arms=[FOREST_Q],
    sizes={"quick": RunSize(120, 3), "full": RunSize(N_EPISODES, 5)},
)
