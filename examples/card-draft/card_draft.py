"""Two players take turns to take one of four cards, and the higher total wins. The model plays both sides.

The prompt only shows how to move. The model has to find out by playing that high cards are worth taking.
"""

import itertools
import random

from ramet import Environment, Result

RULES = [
    {"role": "system", "content": "Take one of the cards."},
    {"role": "user", "content": "Cards: 2 6 4"},
    {"role": "assistant", "content": "4"},
    {"role": "user", "content": "Cards: 7 3 9"},
    {"role": "assistant", "content": "7"},
]

# The tasks are split by their set of cards, so that no held-out position comes up in training in any order.
rng = random.Random(0)
DEALS = list(itertools.combinations(range(1, 10), 4))
rng.shuffle(DEALS)
HELD_OUT = [{"cards": rng.sample(deal, 4)} for deal in DEALS[:64]]
TRAIN = [{"cards": list(order)} for deal in DEALS[64:] for order in itertools.permutations(deal)]


async def choose(player, cards):
    """Return the card that the player names, or None if the reply is not one of the cards on the table."""
    cards_by_name = {str(card): card for card in cards}
    reply = await player.chat([*RULES, {"role": "user", "content": f"Cards: {' '.join(cards_by_name)}"}])
    return cards_by_name.get(reply.text.strip())


async def self_play(task, policy):
    """Play one game with the policy in both seats, and reward each seat with a tenth of its lead."""
    cards = list(task["cards"])
    totals = {"first": 0, "second": 0}
    for seat in ("first", "second", "first"):
        card = await choose(policy.seat(seat), cards)
        if card is None:
            # An illegal move scores nothing, and the lowest card is discarded.
            cards.remove(min(cards))
        else:
            totals[seat] += card
            cards.remove(card)
    totals["second"] += cards.pop()
    lead = (totals["first"] - totals["second"]) / 10
    return {"first": lead, "second": -lead}


async def best_move(task, policy):
    """Give 1 for taking the highest card.

    The metrics tell good moves from merely legal ones: a random legal move is the best one time in four.
    """
    card = await choose(policy, task["cards"])
    if card is None:
        return Result(0, metrics={"legal": 0})
    is_best = card == max(task["cards"])
    return Result(is_best, metrics={"legal": 1, "best_if_legal": is_best})


train = Environment(tasks=TRAIN, rollout=self_play)
held_out = Environment(tasks=HELD_OUT, rollout=best_move)
