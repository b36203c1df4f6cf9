"""The public behavior of both forest agents."""

import copy
import os
import pickle
import random
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest import QForestError
from tests.problems import AliasedMaskEnv, ContextualBanditEnv, Corridor, FaultInjectionEnv, SingleStateEnv

PROBE_OBSERVATIONS = np.random.default_rng(0).uniform(0, 1, (50, 2))


def compute_probe_values(agent):
    return agent.policy().values(PROBE_OBSERVATIONS)


def compute_mean_return(agent):
    return qforest.evaluate(agent.policy(), agent.env, 200, baselines=False).mean


NESTED_SPACE = spaces.Dict(
    a=spaces.Tuple([spaces.Discrete(3), spaces.Dict(b=spaces.Box(0, 1, (2,)))]), c=spaces.MultiBinary(2)
)
OBSERVATION_CASES = {
    "unbounded box": (spaces.Box(-np.inf, np.inf, (3,), np.float64), lambda x: x[1] > 0),
    "integer matrix": (spaces.Box(0, 9, (2, 2), np.int16), lambda x: x[1, 0] > 4),
    "scalar box": (spaces.Box(1e12, 1e12 + 1, (), np.float64), lambda x: x > 1e12 + 0.5),
    "discrete": (spaces.Discrete(6, start=-2), lambda x: x in (-1, 2)),
    "multi-discrete": (spaces.MultiDiscrete([3, 4], start=[5, -1]), lambda x: x[0] == 6),
    "multi-binary": (spaces.MultiBinary(3), lambda x: x[0] ^ x[2]),
    "nested": (NESTED_SPACE, lambda x: x["a"][1]["b"][1] > 0.5),
}


class TestObservations:
    @pytest.mark.parametrize("space_name", OBSERVATION_CASES)
    def test_agent_learns_on_each_observation_space(self, make_agent, space_name):
        space, get_optimal_action = OBSERVATION_CASES[space_name]
        env = ContextualBanditEnv(space, spaces.Discrete(2), lambda x: int(get_optimal_action(x)))
        assert compute_mean_return(make_agent(env).learn(2_500)) > 0.9

    def test_dict_observations_are_matched_by_key(self, make_agent):
        space = spaces.Dict(one=spaces.Discrete(2), other=spaces.Discrete(2))
        policy = make_agent(ContextualBanditEnv(space, spaces.Discrete(2), lambda x: x["one"])).learn(1_500).policy()
        assert policy({"one": 1, "other": 0}) == policy({"other": 0, "unused": 5, "one": 1}) == 1
        assert policy({"other": 1, "one": 0}) == 0

    @pytest.mark.parametrize(("scale", "shift"), [([1e-9, 1e30], [0, 0]), ([1e3, 0.5], [-1e4, 300])])
    def test_learning_is_invariant_to_feature_scale_and_shift(self, make_agent, tmp_path, scale, shift):
        reference = make_agent(Corridor()).learn(1_500)
        make_agent(Corridor(scale=scale, shift=shift)).learn(1_500).policy().save(tmp_path / "scaled.qf")
        assert qforest.load(tmp_path / "scaled.qf").values(PROBE_OBSERVATIONS * scale + shift) == pytest.approx(
            compute_probe_values(reference), rel=1e-4
        )

    def test_initially_constant_feature_is_scale_invariant(self, make_agent):
        class InitiallyConstantEnv(Corridor):
            def get_observation(self):
                return np.array([self.position, self.np_random.uniform() * (self.total_steps > 800)]) * self.scale

        reference, rescaled = (
            make_agent(InitiallyConstantEnv(scale=[1, scale])).learn(2_000).policy() for scale in (1, 2.0**-90)
        )
        assert np.array_equal(rescaled.values(PROBE_OBSERVATIONS * [1, 2.0**-90]), reference.values(PROBE_OBSERVATIONS))

    def test_observation_buffer_may_be_reused_by_env(self, make_agent):
        buffer = np.zeros(2)

        class BufferReusingEnv(Corridor):
            def get_observation(self):
                buffer[:] = super().get_observation()
                return buffer

        assert np.array_equal(
            *(compute_probe_values(make_agent(env()).learn(1_000)) for env in (Corridor, BufferReusingEnv))
        )


ACTION_CASES = {
    "start": (spaces.Discrete(3, start=-7), lambda x: -7 + 2 * x),
    "multi-discrete": (spaces.MultiDiscrete([2, 2], start=[1, 10]), lambda x: [1 + x, 11 - x]),
    "multi-binary": (spaces.MultiBinary(2), lambda x: [x, 1]),
}


class TestActions:
    @pytest.mark.parametrize("space_name", ACTION_CASES)
    def test_policy_returns_elements_of_each_action_space(self, make_agent, space_name):
        space, get_optimal_action = ACTION_CASES[space_name]
        agent = make_agent(ContextualBanditEnv(spaces.Discrete(2), space, get_optimal_action)).learn(2_000)
        assert compute_mean_return(agent) == 1
        assert agent.policy().predict([0, 1]).tolist() == [get_optimal_action(0), get_optimal_action(1)]

    def test_discretized_box_is_accepted(self, make_agent):
        assert (
            make_agent(gymnasium.wrappers.DiscretizeAction(gymnasium.make("Pendulum-v1"), bins=5)).learn(50).steps == 50
        )


class TestMasks:
    def test_masks_apply_in_training_evaluation_and_baselines(self, make_agent):
        result = qforest.evaluate(make_agent(AliasedMaskEnv(), gamma=0.5).learn(2_000).policy(), AliasedMaskEnv(), 10)
        assert result.mean == 11

    def test_masks_apply_to_bootstrap_values(self, make_agent):
        """With the mask, Q(1) = 10 + Q(0)/2, and Q(0) is below 2. Without it, Q(1) would be 20."""
        values = make_agent(AliasedMaskEnv(), gamma=0.5).learn(3_000).policy().q_values(0)
        assert 5 < values[1] < 11.1

    def test_empty_mask_is_rejected(self, make_agent):
        with pytest.raises(QForestError, match="allows no action"):
            make_agent(AliasedMaskEnv()).act(0, {"action_mask": [0, 0]})

    @pytest.mark.parametrize("end_flags", [(True, False), (False, True)])
    def test_empty_mask_is_accepted_at_episode_end(self, make_agent, end_flags):
        agent = make_agent(AliasedMaskEnv(), gamma=0.5)
        for _ in range(700):
            agent.act(0)
            agent.observe(0, 1.0, *end_flags, {"action_mask": [0, 0]})
        assert 0.5 < agent.policy().q_values(0).max() < 2.01


class TestEpisodeEnds:
    @pytest.mark.parametrize(
        ("terminated", "truncated", "value"), [(False, True, 2), (True, False, 1), (True, True, 1)]
    )
    def test_only_truncation_bootstraps(self, make_agent, terminated, truncated, value):
        agent = make_agent(SingleStateEnv(terminated=terminated, truncated=truncated), gamma=0.5).learn(4_000)
        assert agent.policy().q_values([0]).max() == pytest.approx(value, abs=0.05)

    def test_evaluate_truncates_nonterminating_episodes(self, make_agent, monkeypatch):
        monkeypatch.setattr("qforest.training.evaluation.MAX_EPISODE_STEPS", 2_000)
        result = qforest.evaluate(make_agent(SingleStateEnv()).learn(10).policy(), SingleStateEnv(), 3)
        assert (result.mean, result.truncated_count, result.max_steps) == (1_000, 3, 1_000)
        assert "3 stopped at 1,000 steps" in str(result)


FAULTS = {
    "draught is nan": lambda x, *rest: (x * [1, np.nan], *rest),
    "position is inf": lambda x, *rest: (x + np.array([np.inf, 0]), *rest),
    "the reward is nan": lambda x, reward, *rest: (x, np.nan, *rest),
    "the reward is -inf": lambda x, reward, *rest: (x, -np.inf, *rest),
    "the reward is None": lambda x, reward, *rest: (x, None, *rest),
}


class TestInvalidValues:
    @pytest.mark.parametrize("message", FAULTS)
    def test_invalid_value_error_names_the_step_and_preserves_state(self, make_agent, message):
        agent = make_agent(FaultInjectionEnv(700, FAULTS[message]))
        with pytest.raises(QForestError, match=f"step 700, {message}"):
            agent.learn(1_000)
        assert np.array_equal(compute_probe_values(agent), compute_probe_values(make_agent(Corridor()).learn(699)))
        assert np.isfinite(compute_probe_values(agent.learn(500))).all()

    @pytest.mark.parametrize(
        "inject_fault",
        [
            lambda x, reward, terminated, truncated, info: (x, reward, terminated, info),
            lambda x, reward, terminated, truncated, info: (x, reward, terminated, {"time": 1}, truncated),
            lambda x, reward, terminated, truncated, info: (x, terminated, reward, truncated, info),
            lambda x, reward, terminated, truncated, info: (x, reward, np.zeros(2, bool), truncated, info),
        ],
    )
    def test_malformed_step_result_is_rejected(self, make_agent, inject_fault):
        with pytest.raises(QForestError, match="step must return"):
            make_agent(FaultInjectionEnv(1, inject_fault)).learn(10)

    def test_env_exception_is_wrapped_and_agent_is_checkpointed(self, make_agent, tmp_path):
        with pytest.raises(QForestError, match="ZeroDivisionError at step 700") as error_info:
            make_agent(FaultInjectionEnv(700)).learn(1_000, checkpoint=tmp_path / "kept.qf")
        assert isinstance(error_info.value.__cause__, ZeroDivisionError)
        assert qforest.resume(tmp_path / "kept.qf").steps == 699


class TestLimits:
    def test_agent_learns_with_512_features(self, make_agent):
        env = ContextualBanditEnv(spaces.MultiBinary(512), spaces.Discrete(2), lambda x: x[500])
        assert compute_mean_return(make_agent(env).learn(4_000)) > 0.8

    def test_256_actions_are_accepted(self, make_agent):
        rewards = np.linspace(0, 1, 256)
        assert make_agent(SingleStateEnv(rewards, terminated=True)).learn(1_500).policy().q_values([0]).shape == (256,)

    @pytest.mark.parametrize(
        ("observation_space", "action_space", "message"),
        [
            (spaces.Box(0, 1, (1025,)), spaces.Discrete(2), "1,025 features.*limit is 1,024"),
            (spaces.Discrete(2), spaces.Discrete(10**9), "1,000,000,000 actions.*limit is 1,024"),
            (spaces.Discrete(2), spaces.MultiBinary(500), "500 components, and the limit is 256"),
            (spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Discrete(2), "image"),
            (spaces.Dict(camera=spaces.Box(0, 1, (84, 84))), spaces.Discrete(2), "image"),
            (spaces.Text(5), spaces.Discrete(2), "Text observation is not supported"),
        ],
    )
    def test_unsupported_or_oversized_spaces_are_rejected(self, make_agent, observation_space, action_space, message):
        with pytest.raises(QForestError, match=message):
            make_agent(observation_space=observation_space, action_space=action_space)

    def test_memory_mb_bounds_forest_size(self, make_agent):
        def count_forest_bytes(agent):
            return sum(
                array.nbytes for name, array in agent.get_state_arrays().items() if name.startswith("agent.forest.")
            )

        bounded, unbounded = (make_agent(Corridor(), **budget).learn(8_000) for budget in ({"memory_mb": 0.1}, {}))
        assert count_forest_bytes(bounded) <= 0.105 * 2**20 < count_forest_bytes(unbounded)
        with pytest.raises(QForestError, match="Raise memory_mb"):
            make_agent(Corridor(), memory_mb=0.001)


class TestSeeds:
    def test_same_seed_gives_a_byte_identical_file(self, make_agent, tmp_path):
        for name, seed in (("first", 5), ("same", 5), ("other", 6)):
            make_agent(Corridor(), seed=seed).learn(1_200).save(tmp_path / name)
        assert (
            (tmp_path / "first").read_bytes() == (tmp_path / "same").read_bytes() != (tmp_path / "other").read_bytes()
        )

    def test_global_random_state_is_unchanged(self, make_agent):
        def get_global_state():
            return random.getstate(), repr(np.random.get_state())  # noqa: NPY002

        initial_state = get_global_state()
        qforest.evaluate(make_agent(Corridor(), seed=None).learn(700).policy(), Corridor(), 3)
        assert get_global_state() == initial_state

    def test_generated_seed_is_saved_and_reproduces_the_run(self, make_agent, tmp_path):
        agent = make_agent(Corridor(), seed=None).learn(800)
        agent.save(tmp_path / "drawn.qf")
        seed = qforest.load(tmp_path / "drawn.qf").origin.seed
        assert seed != make_agent(Corridor(), seed=None).seed
        assert np.array_equal(
            compute_probe_values(agent), compute_probe_values(make_agent(Corridor(), seed=seed).learn(800))
        )


class TestResume:
    def test_run_resumed_at_episode_end_equals_uninterrupted_run(self, make_agent, tmp_path):
        make_agent(Corridor(), replay_capacity=300).learn(episodes=120).save(tmp_path / "uninterrupted.qf")
        for count in (0, 1, 4, 29, 70):
            make_agent(Corridor(), replay_capacity=300).learn(episodes=count).save(path := tmp_path / f"{count}.qf")
            qforest.resume(path, Corridor()).learn(episodes=120 - count).save(path)
            assert path.read_bytes() == (tmp_path / "uninterrupted.qf").read_bytes(), count

    @pytest.mark.parametrize("copy_agent", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
    def test_copy_trains_identically_to_original(self, make_agent, copy_agent):
        agent = make_agent(Corridor()).learn(episodes=40)
        assert np.array_equal(
            compute_probe_values(copy_agent(agent).learn(500)), compute_probe_values(agent.learn(500))
        )

    def test_repeated_learn_calls_continue_mid_episode(self, make_agent):
        incremental = make_agent(Corridor()).learn(333).learn(1).learn(666)
        assert np.array_equal(
            compute_probe_values(incremental), compute_probe_values(make_agent(Corridor()).learn(1_000))
        )

    def test_episode_is_abandoned_if_env_is_used_between_learn_calls(self, make_agent):
        agent = make_agent(Corridor(horizon=3)).learn(1)
        qforest.evaluate(lambda observation, info: 1, agent.env, 1, baselines=False)
        assert agent.learn(episodes=1).history.lengths.tolist() == [agent.steps - 1]

    def test_resume_reconstructs_registered_env_with_its_arguments(self, make_agent, tmp_path):
        make_agent(gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=7)).save(tmp_path / "lake.qf")
        spec = qforest.resume(tmp_path / "lake.qf").env.spec
        assert (spec.kwargs["is_slippery"], spec.max_episode_steps) == (False, 7)

    def test_resume_rejects_incompatible_spaces_and_policy_only_files(self, make_agent, tmp_path):
        agent = make_agent(Corridor())
        agent.save(tmp_path / "agent.qf")
        agent.policy().save(tmp_path / "policy.qf")
        with pytest.raises(QForestError, match=r"trained on 2 features.*has 4 features"):
            qforest.resume(tmp_path / "agent.qf", "CartPole-v1")
        with pytest.raises(QForestError, match="holds a policy alone"):
            qforest.resume(tmp_path / "policy.qf", Corridor())


class TestInterrupts:
    @pytest.mark.parametrize("delay", [0.05, 0.11, 0.17])
    def test_sigint_saves_a_consistent_agent(self, make_agent, tmp_path, delay):
        agent = make_agent(Corridor()).learn(1)
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            agent.learn(10**9, checkpoint=tmp_path / "stopped.qf")
        saved = qforest.resume(tmp_path / "stopped.qf", Corridor())
        assert np.array_equal(
            compute_probe_values(saved), compute_probe_values(make_agent(Corridor()).learn(saved.steps))
        )
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def test_sigint_is_not_deferred_during_env_step(self, make_agent):
        def raise_interrupt(*outcome):
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the interrupt was deferred")

        with pytest.raises(KeyboardInterrupt):
            make_agent(FaultInjectionEnv(5, raise_interrupt)).learn(10)

    def test_checkpoints_are_saved_periodically(self, make_agent, tmp_path, monkeypatch):
        monkeypatch.setattr("qforest.training.callbacks.CHECKPOINT_INTERVAL_SECONDS", 0.02)
        path, saved_steps = tmp_path / "long.qf", []

        def record_saved_steps(episode):
            time.sleep(0.005)
            saved_steps.extend([qforest.load(path).origin.steps] if path.exists() else [])
            return len(set(saved_steps)) == 3

        agent = make_agent(Corridor()).learn(episodes=1_000, callback=record_saved_steps, checkpoint=path)
        assert len(set(saved_steps)) == 3
        assert qforest.load(path).origin.steps == agent.steps

    def test_an_unwritable_path_fails_before_training(self, make_agent, tmp_path):
        agent = make_agent(Corridor())
        with pytest.raises(QForestError, match=r"Cannot write .*missing"):
            agent.learn(100, checkpoint=tmp_path / "missing" / "agent.qf")
        assert agent.steps == 0


class TestInterface:
    def test_learn_is_a_loop_over_act_and_observe(self, make_agent):
        class SeedRecordingEnv(Corridor):
            def reset(self, *, seed=None, options=None):
                seeds.append(seed)
                return super().reset(seed=seed)

        seeds, env = [], Corridor()
        trained = make_agent(SeedRecordingEnv()).learn(episodes=60)
        agent = make_agent(observation_space=env.observation_space, action_space=env.action_space)
        for seed in seeds:
            (observation, info), terminated, truncated = env.reset(seed=seed), False, False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, info = env.step(agent.act(observation, info))
                agent.observe(observation, reward, terminated, truncated, info)
        assert np.array_equal(compute_probe_values(agent), compute_probe_values(trained))
        assert np.array_equal(agent.history.returns, trained.history.returns)

    def test_observe_learns_from_the_overriding_action(self, make_agent):
        agent = make_agent(SingleStateEnv())
        for step in range(1_500):
            agent.act([0])
            agent.observe([0], step % 2, True, False, action=step % 2)
        assert agent.policy()([0]) == 1
        assert agent.policy().q_values([0])[1] == pytest.approx(1, abs=0.1)

    def test_observe_must_follow_act(self, make_agent):
        with pytest.raises(QForestError, match="must follow a call of act"):
            make_agent(Corridor()).observe([0, 0], 1.0, False, False)

    def test_training_stops_at_the_first_exhausted_budget(self, make_agent):
        assert make_agent(Corridor()).learn(7, episodes=50).steps == 7
        assert make_agent(Corridor()).learn(10**6, episodes=3).episodes == 3
        assert 0 < make_agent(Corridor()).learn(10**9, seconds=0.05).steps < 10**6
        assert make_agent(Corridor()).learn(0).steps == 0

    @pytest.mark.parametrize("budget", [{}, {"steps": -1}, {"steps": 2.5}, {"episodes": "3"}, {"seconds": np.nan}])
    def test_invalid_budget_is_rejected(self, make_agent, budget):
        with pytest.raises(QForestError, match=next(iter(budget), "requires a budget")):
            make_agent(Corridor()).learn(**budget)

    def test_callback_receives_each_episode_and_can_stop_training(self, make_agent):
        records = []
        agent = make_agent(Corridor()).learn(
            10**6, callback=lambda episode: records.append(episode) or len(records) == 5
        )
        history = agent.history
        assert records == list(
            zip(range(1, 6), history.returns, history.lengths, np.cumsum(history.lengths), strict=True)
        )

    def test_policy_is_unchanged_by_later_training(self, make_agent):
        agent = make_agent(Corridor()).learn(800)
        policy, before = agent.policy(), compute_probe_values(agent)
        assert not np.array_equal(compute_probe_values(agent.learn(800)), before)
        assert np.array_equal(policy.values(PROBE_OBSERVATIONS), before)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"gama": 0.9}, "no setting named 'gama'. Did you mean gamma"),
            ({"gamma": 1.5}, "gamma must be a number in \\[0, 1\\], got 1.5"),
            ({"gamma": np.nan}, "gamma must be a number"),
            ({"trees": 2.5}, "trees must be an integer"),
            ({"trees": True}, "trees must be an integer"),
            ({"seed": -1}, "seed must be an integer"),
        ],
    )
    def test_invalid_setting_error_names_the_setting(self, make_agent, settings, message):
        with pytest.raises(QForestError, match=message):
            make_agent(Corridor(), **settings)
