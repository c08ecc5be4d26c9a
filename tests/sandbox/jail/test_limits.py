"""The jail bounds a program's tasks, memory, disk, output and time."""

import pytest

from sandbox.jail.harness import assert_blocked


@pytest.mark.parametrize(
    "start",
    ["os.fork() or (time.sleep(20), os._exit(0))", "_thread.start_new_thread(time.sleep, (20,))"],
    ids=["processes", "threads"],
)
def test_tasks_are_limited(jail, start):
    source = f"""
        import _thread, os, time
        _thread.stack_size(1 << 18)
        started = 0
        try:
            while started < 100:
                {start}
                started += 1
        except (OSError, RuntimeError):
            pass
        print(4 < started <= 64, flush=True)
        os._exit(0)
    """
    jail.expect(source, "True")


@pytest.mark.parametrize(
    "source",
    [
        "data = b'x' * (200 << 20)",
        "data = bytes(20 << 30)",
        """
        import os, time
        for _ in range(5):
            if os.fork() == 0:
                data = b'x' * (30 << 20)
                break
        time.sleep(20)
        """,
        """
        import ctypes, threading, time
        def fill():
            time.sleep(0.05)
            data = b'x' * (200 << 20)
            time.sleep(20)
        threading.Thread(target=fill).start()
        ctypes.CDLL(None).pthread_exit(0)
        """,
        """
        import multiprocessing as mp, time
        data = bytearray(b'x') * (40 << 20)
        def change(_):
            time.sleep(0.1)
            for at in range(0, len(data), 4096): data[at] = 0
            time.sleep(20)
        mp.Pool(3).map(change, range(3))
        """,
        """
        from multiprocessing.shared_memory import SharedMemory
        for _ in range(20):
            block = SharedMemory(create=True, size=10 << 20)
            block.buf[:] = bytes(10 << 20)
            block.close()
        """,
        """
        import multiprocessing as mp, time
        from multiprocessing.shared_memory import SharedMemory
        block = SharedMemory(create=True, size=60 << 20)
        for at in range(0, block.size, 4096): block.buf[at] = 1
        block.close()
        data = b'x' * (60 << 20)
        time.sleep(20)
        """,
    ],
    ids=[
        *("resident", "address-space", "spread-over-processes", "after-the-first-thread-ends"),
        *("copied-on-write", "shared-and-unmapped", "shared-and-private"),
    ],
)
def test_memory_is_limited(jail, source):
    assert jail.verdict(source, limits={"memoryMib": 100}) == "MemoryLimit"


@pytest.mark.parametrize("statement", ["os.memfd_create('x')", "mmap.mmap(-1, 4096)"])
def test_memory_that_would_not_be_counted_is_refused(jail, statement):
    assert_blocked(jail, statement)


def test_limits_cannot_be_raised(jail):
    source = """
        import resource as r
        for kind in (r.RLIMIT_AS, r.RLIMIT_FSIZE, r.RLIMIT_NOFILE, r.RLIMIT_CPU, r.RLIMIT_CORE):
            try:
                r.setrlimit(kind, (r.getrlimit(kind)[1] + 1,) * 2)
                print(kind)
            except ValueError:
                pass
    """
    jail.expect(source, "")


def test_disk_is_limited_even_for_deleted_files(jail):
    source = """
        import os
        kept, written = [], 0
        try:
            for number in range(30):
                kept.append(os.open("file", os.O_CREAT | os.O_WRONLY))
                os.remove("file")
                try:
                    os.pwrite(kept[-1], b"x", 17 << 20)
                    written += 1
                except OSError:
                    pass
        except OSError:
            pass
        print(len(kept), written)
    """
    jail.expect(source, "16 0" if jail.has_landlock else "0 0")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(jail, stream):
    assert jail.verdict(f"import sys\nfor _ in range(40): sys.{stream}.write('x' * 2**20)") == "OutputLimit"


@pytest.mark.parametrize(
    "source",
    [
        "import time\nwhile time.process_time() < 20: pass",
        "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(20)",
        "import os, time\nif os.fork(): os.wait()\nwhile time.process_time() < 20: pass",
        "import multiprocessing as mp\nmp.Pool(2).map(sum, [range(10**10)] * 2)",
        "import multiprocessing as mp\nmp.Queue().get()",
    ],
    ids=["busy", "asleep", "busy-child", "busy-pool", "deadlock"],
)
def test_time_is_limited(jail, source):
    assert jail.verdict(source, limits={"timeSeconds": 0.1}) == "TimeLimit"


@pytest.mark.slow
def test_socket_buffers_do_not_multiply_with_processes(jail):
    source = """
        import os, socket
        os.fork() and os.wait() or os._exit(0)
        try:
            for made in range(1000): socket.socketpair()
        except OSError:
            print(made)
    """
    jail.expect(source, "448")
