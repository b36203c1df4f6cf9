"""Dose titration during the first 26 weeks of warfarin therapy."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON, VISIT_DAYS, MAX_DOSE_MG, MAX_MEASURED_INR = 26, 7, 15.0, 10.0
RULE_PARAMETERS = (7.15, 0.539, 0.925, 0.115, 0.963, 0.718)  # from rule_tuning.py


def compute_dose_factor(age, weight_kg, vkorc1_count, cyp2c9_count):
    """Return the ratio of a patient's expected maintenance dose to a typical patient's."""
    return math.exp(0.01 * (65 - age) + 0.005 * (weight_kg - 80) + 0.28 * (0.8 - vkorc1_count) - 0.3 * cyp2c9_count)


class WarfarinDosing(gymnasium.Env):
    """A clinic sets a patient's daily dose at a weekly visit. The therapeutic range of the INR is 2 to 3.

    The model is a simplified kinetic-pharmacodynamic one, with illustrative constants. Drug exposure follows the dose
    with a half-life of 40 hours, or longer with CYP2C9 variants. A fast and a slow clotting factor follow the exposure.
    The required dose depends on the covariates, an unobserved patient effect, diet, and courses of an interacting
    drug, which lower it by 30%. The patient misses 8% of doses. The INR is measured with an error of 7%.

    Observation: the day, age, weight in kg, counts of VKORC1 and CYP2C9 variant alleles, whether the interacting drug
    is prescribed now and was at the last visit, the last 3 INRs and the last 2 doses in mg, both newest first.
    Action: a Box with the daily dose until the next visit, from 0 to 15 mg.
    Reward: 1 for each day in the range, otherwise minus the distance to it up to 2, and -50 for an adverse event.
    Episodes terminate at a major bleed, whose hazard rises exponentially with the INR, or a thrombosis, whose hazard
    rises as it falls. They are truncated after 26 visits.
    """

    def __init__(self):
        high = np.array([182, 90, 150, 2, 2, 1, 1, *[MAX_MEASURED_INR] * 3, MAX_DOSE_MG, MAX_DOSE_MG])
        self.observation_space = spaces.Box(np.zeros(12), high, dtype=np.float64)
        self.action_space = spaces.Box(0, MAX_DOSE_MG, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, day_count = self.np_random, HORIZON * VISIT_DAYS
        weight_kg = min(rng.lognormal(4.38, 0.2), 150.0)
        self._covariates = rng.uniform(40, 90), weight_kg, int(rng.binomial(2, 0.4)), int(rng.binomial(2, 0.17))
        interactions = np.convolve(rng.random(HORIZON + 1) < 0.05, np.ones(2))[: HORIZON + 1] > 0
        diet = np.convolve(rng.normal(0, 0.08, day_count + 29), 0.9 ** np.arange(30), "valid")
        required_mg = 5 * compute_dose_factor(*self._covariates) * np.exp(rng.normal(0, 0.3) + diet)
        required_mg *= 1 - 0.3 * interactions[:-1].repeat(VISIT_DAYS)
        self._days = np.column_stack([required_mg, rng.random(day_count) > 0.08, rng.random(day_count)]).tolist()
        self._interactions, self._errors = [False, *interactions.tolist()], rng.lognormal(0, 0.07, HORIZON).tolist()
        self._elimination_rate = 0.34 * 0.74 ** self._covariates[3]
        self._time, self._state = 0, (0.0, 0.0, 0.0)
        self._inrs, self._doses = (1.0, 1.0, 1.0), (0.0, 0.0)
        return self._get_observation(), {}

    def step(self, action):
        dose_mg, reward, first_day = min(max(float(action[0]), 0.0), MAX_DOSE_MG), 0.0, self._time * VISIT_DAYS
        exposure_mg, fast_effect, slow_effect = self._state
        for required_mg, adherence, event_draw in self._days[first_day : first_day + VISIT_DAYS]:
            exposure_mg += self._elimination_rate * (adherence * dose_mg - exposure_mg)
            potency = (exposure_mg / required_mg) ** 1.15
            effect = 20.0 * potency / (potency + 37 / 3)  # the required dose gives a steady-state INR of 2.5
            fast_effect += 0.57 * (effect - fast_effect)
            slow_effect += 0.18 * (effect - slow_effect)
            inr = 1.0 + 0.5 * (fast_effect + slow_effect)
            reward += inr - 2.0 if inr < 2.0 else 1.0 if inr <= 3.0 else max(3.0 - inr, -2.0)
            terminated = event_draw < 5e-5 * math.exp(0.9 * (inr - 2.5)) + 1e-3 * math.exp(2.0 * (1.0 - inr))
            if terminated:
                reward -= 50
                break
        self._state = exposure_mg, fast_effect, slow_effect
        self._inrs = min(inr * self._errors[self._time], MAX_MEASURED_INR), *self._inrs[:2]
        self._doses = dose_mg, self._doses[0]
        self._time += 1
        return self._get_observation(), reward, terminated, self._time >= HORIZON, {}

    def _get_observation(self):
        interactions = self._interactions[self._time + 1], self._interactions[self._time]
        return np.array((self._time * VISIT_DAYS, *self._covariates, *interactions, *self._inrs, *self._doses))

    @staticmethod
    def reference_policy(observation, info=None, parameters=RULE_PARAMETERS):
        """Start from a pharmacogenetic dose (as in IWPC, 2009), then adjust it by percentages, as nomograms do.

        The adjustment grows with the projected INR's distance from 2.5, outside a dead band.
        """
        initial_mg, increase_gain, decrease_gain, dead_band, trend_weight, interaction_factor = parameters
        day, *covariates, interaction, last_interaction, inr, last_inr, _, dose_mg, _ = observation.tolist()
        error = math.log(2.5 / max(inr + trend_weight * (inr - last_inr), 1.0))
        if day == 0:
            dose_mg = initial_mg * compute_dose_factor(*covariates)
        elif abs(error) > dead_band:
            dose_mg *= math.exp(error * (increase_gain if error > 0 else decrease_gain))
        dose_mg *= interaction_factor ** (interaction - last_interaction)
        return np.array([min(max(dose_mg, 0.5), MAX_DOSE_MG)], np.float32)
