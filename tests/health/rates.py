"""How often each finding is given on made-up runs. `python -m health.rates`, in tests/, prints the table."""

from collections import Counter

from health.histories import (
    ever_found,
    flat,
    history_of,
    noisy_rows,
    reasons,
    rise_and_fall,
    rising,
    sparse_rows,
)

STEPS = 400
CASES = {
    "healthy, 8 groups a step": {},
    "healthy, 1 group a step": {"groups": 1},
    "healthy, iterations 4": {"iterations": 4},
    "healthy, level after 40 steps": {"accuracy": lambda at: rising(min(10 * at, 1))},
    "healthy, format learned first": {"form": lambda at: min(10 * at, 1)},
    "healthy, format learned first, 1 group a step": {"form": lambda at: min(10 * at, 1), "groups": 1},
    "hard, from an accuracy of 0.03": {
        "form": lambda at: min(10 * at, 1),
        "accuracy": lambda at: 0.03 + at / 2,
        "groups": 2,
    },
    "hard, 1 group a step": {
        "form": lambda at: min(10 * at, 1),
        "accuracy": lambda at: 0.03 + at / 2,
        "groups": 1,
    },
    "flat": {"accuracy": flat},
    "rise and fall": {"accuracy": rise_and_fall},
    "only the format rises": {"accuracy": flat, "form": lambda at: at / 2},
    "accuracy falls to 0": {"accuracy": lambda at: 0.3 - at / 2, "form": lambda at: at},
}


def at_the_end(case, runs):
    rows = (noisy_rows(STEPS, seed=seed, **CASES[case]) for seed in range(runs))
    return Counter(reason for each in rows for reason in reasons(history_of(each)))


def at_any_step(case, runs):
    rows = (noisy_rows(STEPS, seed=seed, **CASES[case]) for seed in range(runs))
    return Counter(reason for each in rows for reason in ever_found(each) if reason != "TooEarly")


def sparse_alarms(every, runs):
    """Runs that learn from few of their steps, and are ever said to update nothing."""
    return sum("NoUpdates" in ever_found(sparse_rows(STEPS, seed=seed, every=every)) for seed in range(runs))


if __name__ == "__main__":
    for name in CASES:
        print(f"{name}, of 100 runs")
        print("  at the end: ", dict(at_the_end(name, 100)))
        if name.startswith(("healthy", "hard")):
            print("  at any step:", dict(at_any_step(name, 100)), flush=True)
    for every in (1, 10):
        print(f"4 steps in 5 teach nothing, logged every {every}: {sparse_alarms(every, 100)} NoUpdates")
