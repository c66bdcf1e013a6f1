"""Signals reach Python during a call to the CPU back end."""

import signal

import pytest

import ridgeline as rl
from harness.process import run_python

KEY = rl.random.key(0)


@pytest.fixture
def on_alarm():
    """Takes a handler, which a signal then calls every 50 ms."""
    previous = signal.getsignal(signal.SIGALRM)

    def start(handler):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)

    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def interrupt(*_):
    signal.setitimer(signal.ITIMER_REAL, 0)
    raise KeyboardInterrupt


def endless_sum():
    return rl.random.normal_sum(KEY, 4 * 10**13)


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_call_and_the_next_one_works(on_alarm, threads):
    before = rl.random.normal_sum(KEY, 10**6)
    with rl.options(num_threads=threads):
        on_alarm(interrupt)
        with pytest.raises(KeyboardInterrupt):
            endless_sum()
        assert rl.random.normal_sum(KEY, 10**6) == before


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("operation", ["linear", "attention"])
def test_ctrl_c_leaves_the_result_unfinished(on_alarm, framework, operation):
    xp = pytest.importorskip(framework)
    shape = (4096, 1 << 15) if operation == "linear" else (1 << 17, 32)
    x = xp.broadcast_to(xp.ones((), dtype=xp.float32), shape)
    arguments = (x, x) if operation == "linear" else (x, x, x)
    out = xp.zeros((4096, 4096) if operation == "linear" else shape, dtype=xp.float32)
    with rl.options(num_threads=2):
        on_alarm(interrupt)
        with pytest.raises(KeyboardInterrupt):
            getattr(rl, operation)(*arguments, out=out)
    assert not out.all()


def test_a_handler_may_call_in_and_let_the_call_go_on(on_alarm):
    seen = []

    def handler(*_):
        seen.append(rl.random.normal_sum(KEY, 10**6))
        if len(seen) == 3:
            interrupt()

    on_alarm(handler)
    with pytest.raises(KeyboardInterrupt):
        endless_sum()
    assert seen == [rl.random.normal_sum(KEY, 10**6)] * 3


def test_python_exits_cleanly_while_a_daemon_thread_is_in_a_call():
    script = """
import threading, time, ridgeline as rl
threading.Thread(target=rl.random.normal_sum, args=(rl.random.key(0), 4 * 10**13), daemon=True).start()
time.sleep(0.5)
print("done")
"""
    assert run_python(script) == "done"
