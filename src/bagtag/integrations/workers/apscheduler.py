"""APScheduler's jobs run in no request.

Without this, every job that is due would run as whoever last woke the scheduler, as `add_job` does.
"""

from bagtag.compat.patching import Patches
from bagtag.integrations.workers.threads import in_no_request


def install(patches: Patches) -> None:
    # Every kind of scheduler hands its jobs to their executors here.
    patches.replace("apscheduler.schedulers.base:BaseScheduler._process_jobs", in_no_request)
