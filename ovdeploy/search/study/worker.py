"""Runs a study's trial in another process."""

from __future__ import annotations

import contextvars
import functools
import pickle
import tempfile
import time
from pathlib import Path

import optuna
import torch

from ovdeploy import journal
from ovdeploy.compression.session import CompressionSession
from ovdeploy.runtime.devices import usable_cpus
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.storage import quiet_optuna
from ovdeploy.search.study.trial_runner import Job, TrialRunner
from ovdeploy.transforms.registry import register, registered


def run_trial(job: bytes, trial: optuna.Trial, folder: Path, until: float, sharing: int) -> StudyTrial:
    """Make and score one trial in this process, and return its record.

    Args:
        job: The pickled `Job`.
        trial: The trial, with its parameters.
        folder: Where its files go.
        until: When its training must end, by the wall clock.
        sharing: How many trials share this machine's cores.
    """
    torch.set_num_threads(max(usable_cpus() // sharing, 1))
    with journal.muted(), quiet_optuna():
        runner = contextvars.copy_context().run(_runner, job)
        return runner.attempt(trial, folder, functools.partial(runner.searched, trial, until - time.time()))


@functools.lru_cache(maxsize=1)
def _runner(content: bytes) -> TrialRunner:
    """Open a pickled job's model and data, once for all of this process's trials.

    The session is never closed: the process that publishes clears its work folder.
    """
    # Only what the main process of this search pickled is ever unpickled.
    job: Job = pickle.loads(content)
    for kind in job.transforms:
        if kind not in registered():
            register(kind)
    # This process ends by being killed, so its temporary files go there too.
    tempfile.tempdir = str(job.destination.parent)
    return TrialRunner(job, CompressionSession(job.request, job.destination).__enter__())
