"""How often each finding is given on made-up runs. `python -m health.rates`, in tests/, prints the table."""

from collections import Counter

from health.histories import ever_found, flat, history_of, noisy_rows, reasons, rise_and_fall, rising

STEPS = 400
CASES = {
    "healthy, 8 groups a step": {},
    "healthy, 1 group a step": {"groups": 1},
    "healthy, iterations 4": {"iterations": 4},
    "healthy, level after 40 steps": {"accuracy": lambda at: rising(min(10 * at, 1))},
    "healthy, format learned first": {"form": lambda at: min(10 * at, 1)},
    "flat": {"accuracy": flat},
    "rise and fall": {"accuracy": rise_and_fall},
    "only the format rises": {"accuracy": flat, "form": lambda at: at / 2},
}


def at_the_end(case, runs):
    rows = (noisy_rows(STEPS, seed=seed, **CASES[case]) for seed in range(runs))
    return Counter(reason for each in rows for reason in reasons(history_of(each)))


def at_any_step(case, runs):
    rows = (noisy_rows(STEPS, seed=seed, **CASES[case]) for seed in range(runs))
    return Counter(reason for each in rows for reason in ever_found(each) if reason != "TooEarly")


if __name__ == "__main__":
    for name in CASES:
        print(f"{name}, of 100 runs")
        print("  at the end: ", dict(at_the_end(name, 100)))
        print("  at any step:", dict(at_any_step(name, 100)), flush=True)
