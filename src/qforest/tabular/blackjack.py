"""The exact transition model of Blackjack (Sutton and Barto, example 5.1), under the rules of `Blackjack-v1`."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qforest.tabular.outcomes import Labels, ModelArguments, Outcomes

OBSERVATION_SHAPE = 32, 11, 2  # player's total, dealer's upcard, usable ace

_DECK = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}  # P(card) in an infinite deck; an ace is 1
_STICK, _HIT = range(2)


class _Hand(NamedTuple):
    total: int = 0
    has_usable_ace: bool = False  # an ace is counted as 11
    is_natural: bool = False  # 21 from the first two cards

    def add_card(self, card: int) -> _Hand:
        hard_total = self.total - 10 * self.has_usable_ace + card
        has_usable_ace = (self.has_usable_ace or card == 1) and hard_total + 10 <= 21
        return _Hand(hard_total + 10 * has_usable_ace, has_usable_ace)

    @property
    def score(self) -> int:
        return self.total if self.total <= 21 else 0


def build_blackjack_model(sab: bool, natural: bool) -> ModelArguments:
    """Return the arguments of `TransitionModel`. `sab` and `natural` are the rule options of `Blackjack-v1`."""
    naturals = [(21, upcard, 1, "natural") for upcard in _DECK]
    states = Labels("state", [*np.ndindex(OBSERVATION_SHAPE), *naturals])

    def get_state_index(hand: _Hand, upcard: int) -> int:
        return states.number((hand.total, upcard, int(hand.has_usable_ace), *["natural"] * hand.is_natural))

    def compute_payoff(player: _Hand, dealer: _Hand) -> float:
        if sab and player.is_natural and not dealer.is_natural:
            return 1
        if player.score > dealer.score:
            return 1.5 if player.is_natural and natural and not sab else 1
        return -1 if player.score < dealer.score else 0

    hands = [*map(_Hand, range(4, 22)), *(_Hand(total, True) for total in range(12, 22)), _Hand(21, True, True)]
    rows, decision_states = [], set()
    for hand, upcard in itertools.product(hands, _DECK):
        decision_states.add(state := get_state_index(hand, upcard))
        for dealer, probability in _compute_dealer_distribution(upcard).items():
            rows.append((2 * state + _STICK, probability, state, compute_payoff(hand, dealer), 0, True))
        for card, probability in _DECK.items():
            next_hand = hand.add_card(card)
            is_bust = next_hand.total > 21
            rows.append((2 * state + _HIT, probability, get_state_index(next_hand, upcard), -is_bust, 0, is_bust))
    start = np.zeros(len(states))
    for card, upcard in itertools.product(_DECK, repeat=2):
        for hand, probability in _enumerate_initial_hands(card):
            start[get_state_index(hand, upcard)] += _DECK[card] * probability * _DECK[upcard]
    terminal = [name for state, name in enumerate(states.names) if state not in decision_states]
    return Outcomes(*zip(*rows, strict=True)), states, Labels("action", ["stick", "hit"]), start, terminal


def _enumerate_initial_hands(first_card: int) -> Iterator[tuple[_Hand, float]]:
    """Yield each two-card hand that begins with `first_card`, with its conditional probability."""
    for card, probability in _DECK.items():
        hand = _Hand().add_card(first_card).add_card(card)
        yield hand._replace(is_natural=hand.total == 21), probability


@functools.cache
def _compute_dealer_distribution(upcard: int) -> dict[_Hand, float]:
    """Return the probability of each final hand of a dealer who hits below 17."""
    final_hands: dict[_Hand, float] = collections.defaultdict(float)
    open_hands = list(_enumerate_initial_hands(upcard))
    while open_hands:
        next_hands: dict[_Hand, float] = collections.defaultdict(float)
        for hand, probability in open_hands:
            if hand.total >= 17:
                final_hands[hand] += probability
            else:
                for card, card_probability in _DECK.items():
                    next_hands[hand.add_card(card)] += probability * card_probability
        open_hands = list(next_hands.items())
    return final_hands
