import socket

from grpo_operator.local.machine import LOOPBACK, Ports


def test_ports_are_distinct_and_not_among_those_that_the_kernel_hands_out():
    ports = Ports()
    taken = [ports.take() for _ in range(500)]
    with socket.socket() as other:
        other.bind((LOOPBACK, 0))
        assert (len(set(taken)), max(taken) < other.getsockname()[1]) == (500, True)
