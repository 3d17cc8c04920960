import threading

from advtools.threads import ahead


def test_results_come_in_order():
    assert list(ahead(lambda number: number * 2, range(20), 3)) == list(range(0, 40, 2))


def test_out_of_order_a_slow_input_holds_up_no_other():
    last_began = threading.Event()

    def work(number):
        if number == 19:
            last_began.set()
        return number if number or last_began.wait(10) else "held up"

    assert set(ahead(work, range(20), 2, 1, in_order=False)) == set(range(20))
