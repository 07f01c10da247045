"""Maps of one data set, with their cache keys, and whether print still works."""

import sys

import datasets

REQUESTS, OFFSET = 64, 5
datasets.disable_progress_bars()


def shift(row, by):
    return {"x": row["x"] + OFFSET + by}


def set_up():
    rows, stdout = datasets.Dataset.from_dict({"x": list(range(20))}), sys.stdout

    def work(number):
        mapped = rows.map(shift, fn_kwargs={"by": number})
        return list(mapped["x"]), mapped._fingerprint, sys.stdout is stdout

    return work
