"""A reference implementation of Algorithms 1 to 5 of Min and Elliott, in plain Python.

It shares with the compiled agent only the initial states of the random streams, and the float32 precision of
observations, thresholds, rewards and leaf means.
"""

import collections
import copy
import math
import statistics

import numpy as np
from scipy import stats

from qforest._core.rng import make_streams

POISSON_QUANTILES = stats.poisson.ppf((np.arange(4096) + 0.5) / 4096, 1).astype(int)


def round_to_float32(value):
    return float(np.float32(value))


class SplitMix64:
    def __init__(self, state):
        self.state = int(state)

    def sample_bits(self):
        self.state = z = (self.state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def sample_uniform(self):
        return (self.sample_bits() >> 11) / 2**53

    def sample_item(self, items):
        return items[int(self.sample_uniform() * len(items))]

    def sample_poisson(self):
        return POISSON_QUANTILES[self.sample_bits() >> 52]


def make_rngs(seed, purpose, count):
    return [SplitMix64(state) for state in make_streams(seed, purpose, count)["state"]]


class RunningMoments:
    def __init__(self):
        self.count, self.total, self.squares = 0, 0.0, 0.0

    def add_sample(self, y):
        self.count, self.total, self.squares = self.count + 1, self.total + y, self.squares + y * y

    def compute_deviation(self):
        return math.sqrt(max(self.squares / self.count - (self.total / self.count) ** 2, 0)) if self.count else 0.0


class ReferenceNode:
    def __init__(self, inherited_moments, depth, ranges, rng):
        """Algorithm 3, createChild."""
        self.moments, self.local_moments, self.depth, self.children = inherited_moments, RunningMoments(), depth, None
        self.tests = [
            (round_to_float32(low + rng.sample_uniform() * (high - low)), RunningMoments(), RunningMoments())
            for low, high in ranges
        ]

    def compute_gain(self, test):
        child_deviation = sum(side.count / self.local_moments.count * side.compute_deviation() for side in test[1:])
        return self.moments.compute_deviation() - child_deviation


class ReferenceTree:
    def __init__(self, agent, bag_rng, test_rng):
        self.settings, self.ranges = agent.settings, agent.ranges
        self.bag_rng, self.test_rng = bag_rng, test_rng
        self.root = ReferenceNode(RunningMoments(), 0, self.ranges, test_rng)
        self.age, self.error_count, self.oobe, self.min_gain, self.node_count = 0, 0, 0.0, self.settings.min_gain, 1

    def find_leaf(self, x):
        node = self.root
        while node.children:
            node = node.children[x[node.feature] > node.threshold]
        return node

    def predict(self, x):
        moments = self.find_leaf(x).moments
        return round_to_float32(moments.total / moments.count if moments.count else self.settings.initial_value)

    def update_node(self, node, x, y):
        node.moments.add_sample(y)
        node.local_moments.add_sample(y)
        for value, (threshold, left, right) in zip(x, node.tests, strict=True):
            (right if value > threshold else left).add_sample(y)
        gains = [node.compute_gain(test) for test in node.tests]
        can_split = node.local_moments.count > self.settings.eta and node.depth < self.settings.max_depth
        if can_split and max(gains) >= self.min_gain:
            tolerance = 1e-6 * math.sqrt(node.local_moments.squares / node.local_moments.count)
            best_features = [index for index, gain in enumerate(gains) if gain >= max(gains) - tolerance]
            node.feature = self.test_rng.sample_item(best_features)
            node.threshold, *sides = node.tests[node.feature]
            node.children = [ReferenceNode(side, node.depth + 1, self.ranges, self.test_rng) for side in sides]
            self.min_gain, self.node_count = self.min_gain * self.settings.min_gain_decay, self.node_count + 2

    def update_oobe(self, x, y):
        """Algorithm 5."""
        if self.settings.oob_error == "relative":
            self.oobe = min(abs((y - self.predict(x) + 1e-4) / (y + 1e-4)), 1)
        elif round_to_float32(y) != self.predict(x):
            self.error_count += 1
            self.oobe = self.error_count / max(self.age, 1)


class RLORFOracle:
    """The settings' ranges must all be 0 to 1, so that observations need no scaling."""

    def __init__(self, settings, action_count, seed):
        self.settings, self.ranges, max_trees = settings, settings.ranges, settings.max_trees
        (self.rng,), (self.forest_rng,) = make_rngs(seed, "agent", 1), make_rngs(seed, "forest", 1)
        bag_rngs, test_rngs = (make_rngs(seed, purpose, action_count * max_trees) for purpose in ("bags", "tests"))
        pairs = list(zip(bag_rngs, test_rngs, strict=True))
        self.tree_rngs = [pairs[action * max_trees : (action + 1) * max_trees] for action in range(action_count)]
        self.ensembles = [
            [ReferenceTree(self, *pair) for pair in rng_pairs[: settings.trees]] for rng_pairs in self.tree_rngs
        ]
        self.buffer = collections.deque(maxlen=settings.replay_capacity)
        self.epsilon, self.steps, self.episodes, self.replacement_count = settings.epsilon_start, 0, 0, 0

    def compute_q_values(self, x):
        return [statistics.fmean(tree.predict(x) for tree in ensemble) for ensemble in self.ensembles]

    def next_action(self, x):
        """Algorithm 2, with ties broken at random."""
        if self.rng.sample_uniform() < self.epsilon or self.steps < self.settings.batch_size:
            return self.rng.sample_item(range(len(self.ensembles)))
        values = self.compute_q_values(x)
        selected, *tied = (action for action, value in enumerate(values) if value == max(values))
        for tie_count, action in enumerate(tied, 2):
            selected = action if self.rng.sample_uniform() * tie_count < 1 else selected
        return selected

    def observe(self, x, action, reward, next_x, terminated, truncated, is_first):
        """Algorithm 1, lines 4 to 27. An observation that has no transition yet takes a row of the buffer, as None."""
        if not is_first:
            self.buffer.pop()
        self.buffer.append((x, action, round_to_float32(reward), None if terminated else next_x))
        if not terminated:
            self.buffer.append(None)
        self.steps += 1
        if self.steps >= self.settings.batch_size:
            for transition in [self.sample_transition() for _ in range(self.settings.batch_size)]:
                self.learn_transition(*transition)
        if terminated or truncated:
            self.episodes += 1
            self.epsilon = max(self.epsilon * self.settings.epsilon_decay, self.settings.epsilon)
            if self.episodes == self.settings.expand_at:
                self.expand_trees()

    def sample_transition(self):
        while (transition := self.rng.sample_item(self.buffer)) is None:
            pass
        return transition

    def learn_transition(self, x, action, reward, next_x):
        y = reward if next_x is None else reward + self.settings.gamma * max(self.compute_q_values(next_x))
        ensemble = self.ensembles[action]
        for tree in ensemble:
            poisson_count = tree.bag_rng.sample_poisson()
            for _ in range(poisson_count):
                tree.age += 1
                tree.update_node(tree.find_leaf(x), x, y)
            if poisson_count == 0:
                tree.update_oobe(x, y)
        max_error = self.settings.replacement_scale * self.forest_rng.sample_uniform()
        draw = self.forest_rng.sample_uniform()
        if candidates := [index for index, tree in enumerate(ensemble) if tree.age > 1 / self.settings.phi]:
            index = candidates[int(draw * len(candidates))]
            if ensemble[index].oobe > max_error:
                ensemble[index] = ReferenceTree(self, *self.tree_rngs[action][index])
                self.replacement_count += 1

    def expand_trees(self):
        """Algorithm 4."""
        for ensemble, rng_pairs in zip(self.ensembles, self.tree_rngs, strict=True):
            best = min(ensemble, key=lambda tree: tree.oobe)
            for pair in rng_pairs[len(ensemble) :]:
                ensemble.append(copy.deepcopy(best))
                ensemble[-1].bag_rng, ensemble[-1].test_rng = pair
