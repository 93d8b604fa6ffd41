"""The ordered parallel map."""

import contextvars
import subprocess
import sys
import threading
import time

import pytest

from weldnn.runtime.parallel import parallel_map


def test_results_keep_their_order_and_calls_see_the_context():
    offset, second_is_done = contextvars.ContextVar("offset"), threading.Event()
    offset.set(10)

    def add(number):
        if number == 0:
            assert second_is_done.wait(60)
        second_is_done.set()
        return number + offset.get()

    assert list(parallel_map(add, range(5), 2)) == [10, 11, 12, 13, 14]


@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_drops_the_other_calls_and_leaves_no_thread(threads):
    started = []

    def divide(number):
        started.append(number)
        time.sleep(0.01)
        return 1 / (number - 1)

    results = parallel_map(divide, range(1000), threads)
    assert next(results) == -1
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(started) < 1000
    assert "weldnn-map" not in [thread.name for thread in threading.enumerate()]


def test_it_works_after_the_main_thread_has_ended():
    code = """if True:
        import threading
        from weldnn.runtime.parallel import parallel_map
        def late():
            threading.main_thread().join()
            print(*parallel_map(abs, [-1, -2], 2))
        threading.Thread(target=late).start()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.stdout == "1 2\n", result.stderr
