import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.distributed.threads import on_ranks


@pytest.mark.skipif(sys.platform != "linux", reason="the policy is Linux's")
def test_gloos_threads_do_not_preempt_and_the_ranks_own_thread_is_as_it_was():
    if subprocess.run(["chrt", "--batch", "0", "true"]).returncode or os.sched_getscheduler(0):
        pytest.skip("this machine sets the policy itself")

    def policies(_):
        found = set()
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # It may have ended.
                if "gloo" in (thread / "comm").read_text():
                    found.add(os.sched_getscheduler(int(thread.name)))
        return os.sched_getscheduler(0), found

    assert on_ranks(2, policies)[0] == (os.SCHED_OTHER, {os.SCHED_BATCH})
