"""Holds the texts on which rounding is judged. Tune it on others, or the figures will flatter it.

The code and the first passage of prose come from the running Python's library and reference, by the Python
Software Foundation. The essay and the conversations are model-written.
"""

import inspect
import shlex
import statistics
from pydoc_data.topics import topics
from typing import Any

_ESSAY = """\
Before the railways, every town kept its own time. Noon was the moment when the sun stood highest over the
church, and a clock in Bristol ran about ten minutes behind one in London. Nobody was troubled by this, since
no traveller moved fast enough to notice. A coachman might carry a watch that was made to gain a little on
the eastward run, and that was the whole of the problem.

Trains changed matters within a decade. A timetable is a promise about two places at once, and it cannot be
kept if the places disagree about the hour. Worse, on a single track the timetable was the only thing that
held two engines apart. The companies therefore carried London time down the line, first in a locked case and
later by telegraph, and set the station clocks by it. For some years many towns lived with both. Some public
clocks were given a second minute hand, and a shopkeeper could open by one and close by the other.

The resistance was not merely stubborn. Local time was a fact of nature that anyone could check with a stick
and a shadow, while railway time was a rule made by a distant board of directors. Clergymen preached against
it, and courts had to decide whether a defendant who arrived on time by one clock was late by the other. Yet
convenience wore the objections down. People who wanted to catch a train set their watches by the station,
employers followed their workers, and by the time that the law caught up there was little left to settle.

It is tempting to read this as a story about machines, but the trains only exposed a choice that had always
been there. A measure can be true to the place where it is taken, or it can be shared with strangers, and it
is seldom able to be both. We have chosen the second so often since then that the first now seems quaint.
"""

_TRIP = (
    "I have three days in Lisbon in October with my father, who can't walk far. How should we plan it?",
    "Lisbon is steep, so the main thing is to ride uphill and walk down. Here is a gentle plan.\n\n"
    "**Day 1: the centre.** The Baixa is flat. Start at the main square by the river, have lunch nearby, and "
    "take a taxi up to a viewpoint for the sunset.\n\n"
    "**Day 2: Belém.** The monastery, the gardens and the famous custard tarts are close together on level "
    "ground. Book tickets ahead so that he doesn't have to stand in a queue.\n\n"
    "**Day 3: the aquarium.** It has lifts and benches, and is a good choice if it rains.\n\n"
    "The pavements are made of small polished stones that get slippery, so he will want rubber soles.",
    "Thanks. Our budget is 600 euros, and the hotel is 110 a night for three nights. Is the rest enough?",
    "The hotel comes to 3 x 110 = 330 euros, which leaves 270, or 90 a day for the two of you. That is "
    "enough if you are careful: allow about 50 for meals, 20 for taxis and 20 for tickets. Many restaurants "
    "have a cheap dish of the day at lunch, and most museums give a discount to visitors over 65.",
    "Could you write a short message asking the hotel for a room near the lift?",
    "Of course:\n\nDear Sir or Madam,\n\nWe have a booking for three nights in October. My father has "
    "difficulty walking, so we would be grateful for a room close to the lift, with a walk-in shower if you "
    "have one. Could you also tell us whether there are any steps at the entrance?\n\nKind regards",
)

_QUERY = (
    "My SQL query to count each customer's orders leaves out customers who have none. Why?\n\n"
    "SELECT c.name, COUNT(*) FROM customers c JOIN orders o ON o.customer_id = c.id GROUP BY c.name;",
    "A plain `JOIN` keeps only the rows that have a match on both sides, so a customer without orders "
    "disappears before the counting starts. Use a left join, and count a column of `orders`:\n\n"
    "```sql\nSELECT c.name, COUNT(o.id) AS order_count\nFROM customers c\n"
    "LEFT JOIN orders o ON o.customer_id = c.id\nGROUP BY c.id, c.name;\n```\n\n"
    "`COUNT(*)` would give 1 for those customers, because the join still produces one row for each of them. "
    "I also grouped by the id, in case two customers share a name.",
    "That works, but when I add WHERE o.year = 2024 they vanish again!",
    "That's a very common trap. For a customer with no orders `o.year` is NULL, and a comparison with NULL "
    "is never true, so the filter throws the row away. Move the condition into the `ON` clause. It then "
    "decides which orders match, rather than which rows survive.",
    "Can you explain it as you would to a child?",
    "Imagine a teacher who wants to know how many red sweets each child has. If she first sends home "
    "everyone without a red sweet, her list will be missing some children. If she keeps the whole class in "
    "the room and just ignores the other colours, she can write a zero next to those names, and nobody is "
    "forgotten. The first way is `WHERE`, and the second is `ON`.",
)


def passages(tokenizer: Any) -> dict[str, list[str]]:
    """Return two passages of each kind. The conversations are in the tokenizer's chat template."""

    def chat(turns: tuple[str, ...]) -> str:
        messages = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    essay = "\n\n".join(paragraph.replace("\n", " ") for paragraph in _ESSAY.split("\n\n"))
    return {
        "prose": [topics["objects"], essay],
        "code": [inspect.getsource(x) for x in (shlex.shlex, statistics.NormalDist)],
        "chat": [chat(_TRIP), chat(_QUERY)],
    }
