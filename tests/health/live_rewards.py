"""Rewards for the runs that are diagnosed as they train. They run in a process of their own."""


def _share_of(completions, share):
    return [float(at < share * len(completions)) for at in range(len(completions))]


def correctness(completions, trainer_state):
    return _share_of(completions, 0.4 if trainer_state.global_step < 3 else 0)


def layout(completions, trainer_state):
    return _share_of(completions, 0.1 + trainer_state.global_step / 7)


def every_other(completions):
    return [float(at % 2) for at in range(len(completions))]


def failing_once(completions, trainer_state):
    if trainer_state.global_step == 1:
        raise KeyError("no such jar")
    return every_other(completions)
