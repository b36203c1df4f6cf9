import numpy as np
import pytest
from scipy.sparse import csr_array

from qforest.tabular.smoothing import compute_posterior_means, estimate_prior_count


@pytest.mark.parametrize("concentration", [1, 4, 12])
def test_prior_count_recovers_the_concentration_of_a_dirichlet_prior(concentration):
    rng = np.random.default_rng(0)
    state_means = rng.dirichlet(np.full(6, 5), 200)
    probabilities = np.concat([rng.dirichlet(concentration * means, 5) for means in state_means])
    counts = csr_array(rng.multinomial(40, probabilities))
    assert estimate_prior_count(counts, 5) == pytest.approx(concentration, rel=0.1)


@pytest.mark.parametrize("counts", [[[7, 0], [0, 3]], [[1, 0], [1, 0]], [[0, 0], [0, 0]], [[2, 3], [0, 0]]])
def test_prior_count_is_zero_without_evidence_of_noise_and_similar_actions(counts):
    assert estimate_prior_count(csr_array(counts), 2) == 0


def test_posterior_means_add_pseudo_samples_of_the_state_and_skip_untried_actions():
    counts = np.array([[6, 0], [0, 2], [0, 0]])
    means = compute_posterior_means(csr_array(counts), counts.sum(axis=1)[None], 4).toarray()
    assert means == pytest.approx(np.array([[9 / 10, 1 / 10], [3 / 6, 3 / 6], [0, 0]]))
