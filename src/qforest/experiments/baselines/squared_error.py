"""Min and Elliott's DQN: Stable-Baselines3's network, replay buffer and loop, with a squared-error loss.

It makes a small update at every environment step, for which PyTorch's overhead is several times the arithmetic. So the
update runs in NumPy, on memory shared with the PyTorch network.
"""

from typing import Any

import numpy as np
import stable_baselines3
import torch

from qforest.experiments.baselines.network import Adam, MultilayerPerceptron, RMSprop

_OPTIMIZERS: dict[type, type[Adam | RMSprop]] = {torch.optim.Adam: Adam, torch.optim.RMSprop: RMSprop}


class SquaredErrorDQN(stable_baselines3.DQN):  # type: ignore[misc]
    def _setup_model(self) -> None:
        super()._setup_model()
        self._network, self._target = _share_weights(self.q_net), _share_weights(self.q_net_target)
        self._optimizer = _OPTIMIZERS[self.policy.optimizer_class](self._network.weights, self.learning_rate)
        self.replay_buffer.to_torch = np.asarray
        self.policy.set_training_mode = lambda _: None  # no layer depends on the mode

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Minimize the squared one-step TD error, with no gradient clipping."""
        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size)
            max_next_values = self._target.compute_outputs(batch.next_observations).max(axis=1, keepdims=True)
            targets = batch.rewards + (1 - batch.dones) * self.gamma * max_next_values
            gradient = self._network.compute_gradient(batch.observations, batch.actions[:, 0], targets[:, 0])
            self._optimizer.apply_gradient(gradient)

    def predict(self, observation: Any, **_: Any) -> tuple[Any, None]:
        if np.random.rand() < self.exploration_rate:  # noqa: NPY002  # the generator that the library seeds
            return np.array([self.action_space.sample()]), None
        return self._network.compute_outputs(observation).argmax(axis=1), None

    def _on_step(self) -> None:
        if self.num_timesteps % self.target_update_interval == 0:
            self._target.weights[:] = self._network.weights
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)


def _share_weights(module: Any) -> MultilayerPerceptron:
    """Return a NumPy network whose weights share memory with the parameters of `module`."""
    weights = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    torch.nn.utils.vector_to_parameters(weights, module.parameters())
    return MultilayerPerceptron(weights.numpy(), [tuple(parameter.shape) for parameter in module.parameters()])
