"""The built-in environments, against their rules."""

import copy
from collections import Counter
from functools import reduce
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.environments import Environment, Game
from grpo_trainer.environments import cube
from grpo_trainer.environments.catalogue import opened
from grpo_trainer.environments.frozen_lake import FrozenLake
from grpo_trainer.environments.sokoban import Sokoban

DISTINCT = "abcdefghijklmnopqrstuvwx"
# The stickers of each corner piece, read off the unfolded net.
CORNERS = [
    (0, 4, 17),
    (1, 13, 16),
    (2, 5, 8),
    (3, 9, 12),
    (20, 7, 10),
    (21, 11, 14),
    (22, 6, 19),
    (23, 15, 18),
]
seeded = settings(derandomize=True, max_examples=50, deadline=None)


def after(moves, stickers=DISTINCT):
    return reduce(cube.turned, moves, stickers)


def inverse(move):
    return move[0] if move.endswith("'") else move + "'"


def order(moves):
    return next(n for n in range(1, 100) if after(moves * n) == DISTINCT)


@pytest.mark.parametrize("move", cube.MOVES)
def test_turn_has_order_four_and_its_prime_undoes_it(move):
    assert (order([move]), after([move, inverse(move)]), after([move] * 3)) == (
        4,
        DISTINCT,
        after([inverse(move)]),
    )


@pytest.mark.parametrize(("first", "second"), list(combinations("UDLRFB", 2)))
def test_only_opposite_faces_commute_and_neighbours_have_the_known_orders(first, second):
    if first + second in ("UD", "LR", "FB"):
        assert after([first, second]) == after([second, first])
        assert cube.is_solved(after([first, inverse(second)], cube.SOLVED))  # turns the whole cube
    else:
        commutator = [first, second, inverse(first), inverse(second)]
        assert (order([first, second]), order([first, inverse(second)]), order(commutator)) == (15, 9, 6)


@seeded
@given(st.lists(st.sampled_from(cube.MOVES), max_size=30))
def test_moves_keep_every_corner_whole_and_can_be_undone(moves):
    def pieces(stickers):
        return {frozenset(stickers[at] for at in corner) for corner in CORNERS}

    assert pieces(after(moves)) == pieces(DISTINCT)
    assert after([*moves, *map(inverse, reversed(moves))]) == DISTINCT


def test_cube_has_the_published_number_of_positions_at_each_distance():
    seen, front, counts = {cube.SOLVED}, {cube.SOLVED}, []
    for _ in range(5):
        front = {cube.turned(state, m) for state in front for m in cube.MOVES if m[0] in "URF"} - seen
        seen |= front
        counts.append(len(front))
    assert counts == [6, 27, 120, 534, 2256]


def test_seeds_give_ragens_scrambles_and_two_moves_solve_each():
    assert [cube.scramble(seed, 1) for seed in range(123, 128)] == [["U"], ["B"], ["L'"], ["D'"], ["R"]]
    solving = {}
    for move in cube.MOVES:
        (game := cube.RubiksCube()).reset(123)
        solving[move] = game.step(move)
    assert {move: t.reward for move, t in solving.items() if t.is_over and t.is_success} == {"U'": 1, "D'": 1}


def solution(game, most):
    """The transitions of a shortest win, by trying every action."""
    front, seen = [(game, [])], set()
    for _ in range(most):
        following = []
        for before, path in front:
            for action in game.actions:
                step = (now := copy.deepcopy(before)).step(action)
                if step.is_success:
                    return [*path, step]
                if not step.is_over and step.observation not in seen:
                    seen.add(step.observation)
                    following.append((now, [*path, step]))
        front = following
    return None


@pytest.mark.parametrize(("boxes", "seeds"), [(1, 30), (2, 4)])
def test_every_sokoban_can_be_solved_within_its_budget_and_pays_as_documented(boxes, seeds):
    for seed in range(seeds):
        shown = (game := Sokoban(boxes=boxes)).reset(seed)
        assert (shown.count("X"), shown.count("√"), shown) == (boxes, 0, Sokoban(boxes=boxes).reset(seed))
        steps = solution(game, 10)
        assert sum(step.reward for step in steps) == pytest.approx(10 + boxes - 0.1 * len(steps))


def test_sokoban_walls_block_and_displacing_a_box_costs():
    (game := Sokoban(coordinates=True)).reset(0)
    game._floor, game._targets = {(1, n) for n in range(1, 5)} | {(2, 1)}, ((1, 3), (2, 1))
    game._player, game._boxes = (1, 1), {(1, 2)}
    steps = [game.step(action) for action in ("Up", "Right", "Right", "Right")]
    assert [(s.reward, s.is_effective) for s in steps] == [
        (-0.1, False),
        (0.9, True),
        (-1.1, True),
        (-0.1, False),
    ]
    assert steps[1].observation.splitlines()[1::7] == ["#_P√_#", "You: (1, 2)"]
    assert steps[2].observation.splitlines()[1] == "#__SX#"


def test_every_lake_can_be_crossed_and_a_hole_ends_it_with_nothing():
    fallen = []
    for seed in range(15):
        (game := FrozenLake(hole_chance=0.4, slip_chance=0)).reset(seed)
        fallen += [s for a in game.actions if "X" in (s := copy.deepcopy(game).step(a)).observation]
        steps = solution(game, 16)
        assert ([step.reward for step in steps][-1], "√" in steps[-1].observation) == (1, True)
    assert {(step.reward, step.is_over, step.is_success) for step in fallen} == {(0, True, False)}


def test_one_move_in_five_slips_sideways():
    moves = Counter()
    for seed in range(600):
        start = (game := FrozenLake(hole_chance=0)).reset(seed).index("P")
        if start in (6, 7, 11, 12):  # the middle of the lake
            moves[game.step("Right").observation.replace("√", "P").index("P") - start] += 1
    assert (set(moves), moves[1] / moves.total()) == ({1, 5, -5}, pytest.approx(0.8, abs=0.08))


def test_gymnasium_environment_is_played_by_named_actions():
    names = ["Up", "Right", "Down", "Left"]
    with opened(Game(name="gymnasium", id="CliffWalking-v1", actions=names, success_reward=-1)) as game:
        shown = game.reset(0)
        steps = [game.step(action) for action in ["Left", "Up", *["Right"] * 11, "Down"]]
    assert ("x  C  C" in shown, shown.endswith("Observation: 36"), game.actions) == (True, True, names)
    assert [(s.is_over, s.is_success) for s in steps] == [(False, False)] * 13 + [(True, True)]
    assert [step.is_effective for step in steps[:2]] == [False, True]


@pytest.mark.parametrize(
    ("game", "said"),
    [
        ({"id": "Pendulum-v1"}, "only Discrete"),
        ({"id": "CliffWalking-v1", "actions": ["Up", "up", "a", "b"]}, "it has 4 actions"),
    ],
)
def test_gymnasium_environment_that_cannot_be_played_says_why(game, said):
    with pytest.raises(ValueError, match=said), opened(Game(name="gymnasium", **game)):
        pass


def test_mix_deals_puzzles_by_weight_with_running_seeds():
    rules = Environment(mix=[Game(name="sokoban", weight=2), Game(name="rubiks_cube")], first_seed=10)
    dealt = [(game.label, seed) for game, seed in map(rules.puzzle, range(4))]
    assert dealt == [("sokoban", 10), ("sokoban", 11), ("rubiks_cube", 12), ("sokoban", 13)]
