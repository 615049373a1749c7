"""Keeps a loop over chunks from paying for its memory again and again."""

import numpy as np


def retain_freed_chunks() -> None:
    """glibc gives freed memory back to the system beyond twice the largest block that it has seen freed.

    In a new process that is a chunk or two, so every tensor would fault its pages in anew, which takes
    as long as the check itself. One larger block, never touched, raises the mark.
    """
    np.empty(4 << 20, np.uint8)
