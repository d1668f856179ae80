"""Two players take turns to take one of four cards, and the higher total wins. The model plays both sides.

The prompt shows how to move. That high cards are worth taking, the model has to find out by playing.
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

# The split is by set of cards, so no held-out position comes up in training in any order.
rng = random.Random(0)
DEALS = list(itertools.combinations(range(1, 10), 4))
rng.shuffle(DEALS)
HELD_OUT = [{"cards": rng.sample(deal, 4)} for deal in DEALS[:64]]
TRAIN = [{"cards": list(order)} for deal in DEALS[64:] for order in itertools.permutations(deal)]


async def choose(player, cards):
    """The card that the player names, or None if it names none on the table."""
    names = {str(card): card for card in cards}
    reply = await player.chat([*RULES, {"role": "user", "content": f"Cards: {' '.join(names)}"}])
    return names.get(reply.text.strip())


async def self_play(task, policy):
    cards, totals = list(task["cards"]), {"first": 0, "second": 0}
    for seat in ("first", "second", "first"):
        card = await choose(policy.seat(seat), cards)
        totals[seat] += card or 0
        cards.remove(card or min(cards))  # an illegal move scores nothing, and burns the lowest card
    totals["second"] += cards.pop()
    lead = (totals["first"] - totals["second"]) / 10
    return {"first": lead, "second": -lead}


async def best_move(task, policy):
    """The metrics tell better play from merely legal play: a legal move at random is the best one time in four."""
    card = await choose(policy, task["cards"])
    if card is None:
        return Result(0, metrics={"legal": 0})
    best = card == max(task["cards"])
    return Result(best, metrics={"legal": 1, "best_if_legal": best})


train = Environment(tasks=TRAIN, rollout=self_play)
held_out = Environment(tasks=HELD_OUT, rollout=best_move)
