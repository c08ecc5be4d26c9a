"""Questions of two or three hops, whose facts are hidden among like facts and real prose, as in BABILong.

A world has made-up people and firms, with two facts of each kind about each. A question follows a chain of
them. Its passages are the chain, every other fact about those in the chain, and then facts about others and
sentences of prose in equal parts. Unlike in BABILong, the order of the facts means nothing.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice

from grpo_api.base import Json

_PEOPLE, _FIRMS = 400, 200
_CITIES = [
    "Riga",
    "Quito",
    "Osaka",
    "Perth",
    "Tunis",
    "Lisbon",
    "Seville",
    "Dakar",
    "Bergen",
    "Hanoi",
    "Lima",
    "Cork",
    "Accra",
    "Graz",
    "Pune",
    "Oslo",
]
# How a question names the relation, and how a fact states it.
_TO_PERSON = {"the mentor of {}": "{} was trained by {}.", "the landlord of {}": "{} rents a flat from {}."}
_TO_FIRM = {"the employer of {}": "{} works at {}.", "the insurer of {}": "{} has a policy with {}."}
_TO_CITY = {
    "Where is {} based?": "{} has its head office in {}.",
    "Where does {} export to?": "{} ships goods to {}.",
}


def _names(draw: random.Random, taken: set[str]) -> Iterator[str]:
    def word() -> str:
        sounds = (draw.choice("bdfghjklmnprstvz") + draw.choice("aeiou") for _ in range(draw.choice((2, 3))))
        return "".join(sounds).capitalize()

    while True:
        if (name := f"{word()} {word()}") not in taken:
            taken.add(name)
            yield name


class World:
    def __init__(self, seed: str, prose: Sequence[str], taken: set[str]) -> None:
        """Worlds that share `taken` share no name."""
        self._draw, self._prose = (draw := random.Random(seed)), prose
        names = _names(draw, taken)
        self._people, firms = list(islice(names, _PEOPLE)), list(islice(names, _FIRMS))
        self._facts: dict[str, dict[str, tuple[str, str]]] = {name: {} for name in (*self._people, *firms)}
        kinds = (
            (self._people, _TO_PERSON, self._people),
            (self._people, _TO_FIRM, firms),
            (firms, _TO_CITY, _CITIES),
        )
        for subjects, relations, objects in kinds:
            for subject in subjects:
                others = draw.sample([each for each in objects if each != subject], len(relations))
                for (asked, stated), other in zip(relations.items(), others, strict=True):
                    self._facts[subject][asked] = other, stated.format(subject, other)

    def question(self, hops: int, length: int) -> Json:
        draw, gold, near = self._draw, [], list[str]()
        at = text = draw.choice(self._people)
        for relations in (_TO_PERSON, _TO_FIRM, _TO_CITY)[-hops:]:
            asked, known = draw.choice(list(relations)), self._facts[at]
            near += [fact for _, fact in known.values()]
            (at, fact), text = known[asked], asked.format(text)
            gold.append(fact)
        others = [fact for known in self._facts.values() for _, fact in known.values() if fact not in near]
        room = length - len(near)
        passages = [*near, *draw.sample(others, room // 2), *draw.sample(self._prose, room - room // 2)]
        draw.shuffle(passages)
        return {"question": text, "passages": passages, "gold": list(map(passages.index, gold)), "answer": at}
