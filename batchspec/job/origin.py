"""Works out a new job's origin: the public name of its input, and the jobs upstream of it."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import urlsplit

from batchspec.inputs.options import InputOptions
from batchspec.inputs.plan import InputPlan
from batchspec.output.card.summary import model_name
from batchspec.output.manifest import Manifest
from batchspec.output.origin import Origin, UpstreamJob

_HUB_URL = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)")


def origin_of(options: InputOptions, plan: InputPlan, upstream: Mapping[str, Manifest]) -> Origin:
    """`upstream` has the jobs that wrote the input, by their folders."""
    jobs = []
    for folder, manifest in upstream.items():
        theirs = manifest.origin or Origin(None)
        name = _last_part(folder)
        jobs.append(UpstreamJob(1, name, manifest.job_id, model_name(manifest), theirs.source))
        jobs += [replace(job, steps=job.steps + 1) for job in theirs.upstream]
    nearest: dict[str, UpstreamJob] = {}  # Several jobs may share one that is further up.
    for job in sorted(jobs, key=lambda job: job.steps):
        nearest.setdefault(job.job_id, job)

    path = options.path or options.dataset or ""
    hub_id = path if plan.commit else (match := _HUB_URL.match(path)) and match[1]
    # The path of one job's parts may end in data/*.parquet, which says less than its folder's name.
    name = _last_part(next(iter(upstream)) if len(upstream) == 1 else path)
    return Origin(hub_id or name or None, bool(hub_id), tuple(nearest.values()))


def _last_part(path: str) -> str:
    """A URL's user, password, host and query may be secret, so they go with its folders."""
    if "://" in path:
        path = urlsplit(path.rpartition("::")[2]).path
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name
