"""One thread_map call deletes the bar class's lock while another still needs it: AttributeError: _lock."""

from threading import Event, Thread, current_thread

from tqdm import tqdm
from tqdm.contrib.concurrent import thread_map

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    second_in, first_out = Event(), Event()
    first_thread = current_thread()
    second: list[Thread] = []

    class Bar(tqdm):
        """A class that has no lock yet. Both calls find that out before either makes one."""

        @classmethod
        def get_lock(cls) -> object:
            if current_thread() is first_thread and not second:
                second.append(trial.interject(map_second))
            return super().get_lock()

    def wait_for_first(item: int) -> int:
        second_in.set()
        first_out.wait()
        return item

    def map_second() -> None:
        trial.expect_equal(thread_map(wait_for_first, [2], tqdm_class=Bar, disable=True), [2], "a wrong result")

    first = thread_map(lambda item: second_in.wait() and item, [1], tqdm_class=Bar, disable=True)
    trial.expect_equal(first, [1], "a wrong result")
    first_out.set()
    second[0].join()
