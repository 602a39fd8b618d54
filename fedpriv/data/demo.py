"""Synthetic support tickets, put together from phrases. Nobody wrote or received them."""

import random
from pathlib import Path

from fedpriv.data.tables import Table

TRAIN_ROWS, TEST_ROWS = 4000, 1000

_ITEMS = ["kettle", "desk lamp", "router", "blender", "heater", "printer", "speaker", "monitor"]
_TIMES = ["today", "last night", "on Monday", "this week", "again", "two days ago", "in March"]
_TOPICS = {
    "account": [
        "I cannot sign in to see my {item} order",
        "the password reset link expired {time}",
        "please change the email address on my profile",
        "somebody else seems to have logged in as me {time}",
        "the code for two-step verification never comes",
        "I want my profile and my details deleted",
        "the app locked me out {time}",
        "my user name is not recognised any more",
        "can you merge my two memberships",
        "the site signs me out whenever I open the basket",
    ],
    "billing": [
        "I was charged twice for the {item}",
        "the invoice I got {time} shows the wrong amount",
        "my card was declined {time} although it has funds",
        "the refund for the {item} has not reached my bank",
        "the discount code was not taken off the price",
        "there is a fee on my statement that I never agreed to",
        "I need a receipt with the tax shown",
        "the monthly instalment went up {time}",
        "you took the money although I cancelled",
        "can I pay for the {item} by transfer",
    ],
    "delivery": [
        "the {item} should have come {time} and is not here",
        "the tracking page has not moved for days",
        "the courier left my parcel in the rain {time}",
        "my package went to the wrong street",
        "the driver says nobody was home {time}",
        "only one of the two boxes turned up",
        "can you send the {item} to a pickup point",
        "the shipment is stuck at customs",
        "I need a later slot for the drop-off",
        "it says delivered but the porch is empty",
    ],
    "fault": [
        "the {item} stopped working {time}",
        "my {item} makes a loud buzzing noise",
        "there is a smell of burning from the {item}",
        "the power button is stuck",
        "the {item} switches itself off after a minute",
        "a red light keeps blinking and nothing happens",
        "the casing cracked {time} in normal use",
        "the cable gets too hot to touch",
        "since the update the {item} will not start",
        "a part has come loose and rattles inside",
    ],
}
_VAGUE = [
    "I have a problem with my {item} order",
    "I wrote to you {time} and nothing has changed",
    "something went wrong {time}",
]
_OPENINGS = ["", "", "Hello.", "Good morning.", "Sorry to bother you.", "Urgent!", "Hi there."]
_ENDINGS = ["", "", "Thanks.", "Please help.", "What can I do?", "Call me back.", "Not happy."]
_BRANCHES = ["north", "south", "east", "west", "centre"]


def demo_table(split: str, count: int) -> Table:
    """The first `count` rows of the "train" or "test" split, which are always the same."""
    draw = random.Random(f"demo {split}")
    rows = [_ticket(draw, f"{split}-{draw.randint(row // 4, row // 2)}") for row in range(count)]
    cells = [list(column) for column in zip(*rows, strict=True)]
    names = ("text", "label", "user", "branch")
    return Table(Path(f"demo ({split})"), names, range(1, count + 1), cells, "row")


def _ticket(draw: random.Random, user: str) -> tuple[str, str, str, str]:
    label, other = draw.sample(list(_TOPICS), 2)
    # Some tickets are vague and some raise a second matter, so that no model gets them all.
    phrases = [draw.choice(_VAGUE if draw.random() < 0.06 else _TOPICS[label])]
    if draw.random() < 0.2:
        phrases.append("by the way, " + draw.choice(_TOPICS[other]))
    details = {"item": draw.choice(_ITEMS), "time": draw.choice(_TIMES)}
    sentences = [phrase[0].upper() + phrase[1:].format(**details) + "." for phrase in phrases]
    text = " ".join([draw.choice(_OPENINGS), *sentences, draw.choice(_ENDINGS)]).strip()
    return text, label, user, _BRANCHES[int(user.rpartition("-")[2]) % len(_BRANCHES)]
