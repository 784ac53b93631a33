"""The program of the ranks that `run_spawned` starts. Rank 0 reports whatever they have to say."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from splatkit.core.errors import InputError


def main(meeting: Path, rank: int, size: int) -> None:
    # Ctrl-C reaches every process of a terminal. Until training begins, it is for rank 0 alone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # On Windows, numpy's DLLs look at standard input as they load, and would wait for our read.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with, args=[pipe], daemon=True).start()
    with (meeting / "request").open("rb") as file:
        sys.path[:], sys.argv[:] = pickle.load(file)
        work, request = pickle.load(file)

    from splatkit.kernels.failures import plain_failure
    from splatkit.placements.sharded.cluster import file_store
    from splatkit.training.sharded.start import joined, run_rank

    store = file_store(meeting)
    store.set(f"started/{rank}", "")
    try:
        with joined(store, rank, size, seconds=request.config.rank_timeout) as ranks:
            run_rank(work, ranks, rank, request)
    except BaseException as error:
        if not (isinstance(error, InputError | KeyboardInterrupt) or plain_failure(error)):
            raise


def _end_with(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    os._exit(0)
