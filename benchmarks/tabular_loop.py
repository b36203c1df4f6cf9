"""Steps per second of the compiled loop, against a plain NumPy loop over Gymnasium's Taxi.

python -m benchmarks.tabular_loop
"""

import statistics
import time
from collections.abc import Callable

import gymnasium
import numpy as np

import qforest

SETTINGS = {"gamma": 0.99, "alpha": 0.5, "epsilon": 0.1}
N_ROUNDS = 5


def run_numpy_q_learning(steps: int, seed: int, gamma: float, alpha: float, epsilon: float) -> None:
    """Run textbook Q-learning. Unlike the compiled loop, it handles neither masks nor ties."""
    env, generator = gymnasium.make("Taxi-v4"), np.random.default_rng(seed)
    q = np.zeros((500, 6))
    state, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = int(generator.integers(6) if generator.random() < epsilon else q[state].argmax())
        next_state, reward, terminated, truncated, _ = env.step(action)
        target = reward if terminated else reward + gamma * q[next_state].max()
        q[state, action] += alpha * (target - q[state, action])
        state = env.reset()[0] if terminated or truncated else next_state


def measure_steps_per_second(train: Callable[[int, int], object], steps: int, seed: int) -> float:
    """Return steps per CPU second, including the construction of the environment and the agent."""
    start = time.process_time()
    train(steps, seed)
    return steps / (time.process_time() - start)


def main() -> None:
    def make_wrapped_env() -> gymnasium.Env:
        return gymnasium.Wrapper(gymnasium.make("Taxi-v4"))

    loops = {
        "plain NumPy": (lambda n, seed: run_numpy_q_learning(n, seed, **SETTINGS), 200_000),
        "compiled": (lambda n, seed: qforest.QLearning("Taxi-v4", seed=seed, **SETTINGS).learn(n), 20_000_000),
        "compiled, default settings": (lambda n, seed: qforest.QLearning("Taxi-v4", seed=seed).learn(n), 20_000_000),
        "Gymnasium loop": (
            lambda n, seed: qforest.QLearning(make_wrapped_env(), seed=seed, **SETTINGS).learn(n),
            40_000,
        ),
    }
    for train, _ in loops.values():
        train(10, 0)  # compiles the kernels, or loads them
    rounds = [
        [measure_steps_per_second(train, steps, seed) for train, steps in loops.values()] for seed in range(N_ROUNDS)
    ]
    print(f"Q-learning on Taxi-v4, medians of {N_ROUNDS} rounds")
    for index, name in enumerate(loops):
        rate, ratios = statistics.median(row[index] for row in rounds), [row[index] / row[0] for row in rounds]
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"{name:28}{rate:14,.0f} steps/s{statistics.median(ratios):8.1f} times ({spread})")


if __name__ == "__main__":
    main()
