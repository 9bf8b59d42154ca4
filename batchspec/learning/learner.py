"""Carries out the rule's decisions between a job's steps."""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.options import EngineOptions
from batchspec.core.work import Progress, Work
from batchspec.device.choice import on_device
from batchspec.drafters.heads import provenance
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.engine.loop import StepRecord
from batchspec.engine.runtime import Runtime
from batchspec.engine.schedule.budget import DraftPlan, StepShape
from batchspec.learning.corpus import Corpus
from batchspec.learning.head_store import HeadStore, SavedHead
from batchspec.learning.rule import Decision, Outlook, Rule, is_idle
from batchspec.learning.session import TrainingSession
from batchspec.learning.switch import Switch
from batchspec.learning.workload import Costs, Workload
from batchspec.models.decoder import Decoder

log = logging.getLogger(__name__)

Tag = TypeVar("Tag")
_REVIEW_SECONDS = 15.0  # The rule is asked, the folder read and a claim renewed this often.
_FEWEST_STEPS = 16  # The rule judges no workload of fewer.
# Training alternates with generation, of which it leaves enough to keep rows and logs coming.
_SLICE_SECONDS, _GENERATING_SHARE = 2.0, 0.25


class _Phase(Enum):
    LOOKUP = auto()  # It collects text, and looks out for a head in the folder.
    TRAINING = auto()
    HEAD = auto()
    SETTLED = auto()  # It stays on lookup for good.


class Learner(Generic[Tag]):
    """Wraps a job's steps. It sees the engine's requests, so a recipe's calls count too."""

    def __init__(
        self,
        runtime: Runtime,
        engine: EngineOptions,
        store: HeadStore,
        steps: Callable[[Iterable[Work[Tag] | None]], Generator[Progress[Tag], None, None]],
        rows: int | None,  # the output rows that this run has to write, if that is known
    ) -> None:
        loop, target, measured = runtime.loop, runtime.target, runtime.loop.costs
        assert isinstance(target, Decoder) and measured is not None
        self._loop, self._target, self._store = loop, target, store
        self._steps, self._rows, self._rule = steps, rows, Rule()
        self._switch = Switch(loop, target, runtime.tokenizer)
        token_seconds = (measured.forward[-1] + measured.sample[-1]) / measured.sizes[-1]
        step_seconds = measured.forward[0] + measured.sample[0]
        self._costs = Costs(token_seconds, step_seconds, target.spec.layers, runtime.gpus)
        self._joint_pass = runtime.ranks.joint_pass
        self._session: TrainingSession | None = None
        self._enter(_Phase.LOOKUP)
        self._finished = self._running = self._written = 0
        self._roots = 0  # in the last step, counting the requests whose prefill ended
        self._next_slice, self._next_review = 0.0, time.monotonic() + _REVIEW_SECONDS
        self._logged = ""
        self._cache_can_shrink = engine.kv_cache_tokens == "auto"
        if self._cache_can_shrink and loop.limits.length < loop.limits.context:
            log.warning(
                "drafter=learn stays on suffix lookup: the KV cache holds less than one whole "
                "context, so it can spare no memory"
            )
            self._enter(_Phase.SETTLED)

    def run(self, source: Iterable[Work[Tag] | None]) -> Generator[Progress[Tag], None, None]:
        self._loop.on_timed = self._record
        try:
            if self._phase is _Phase.LOOKUP:
                self._guarded(self._take_saved_head)
            with closing(self._steps(source)) as steps:
                for progress in steps:
                    self._finished += len(progress.completions)
                    self._running = progress.running
                    roots, self._roots = self._roots, 0
                    yield replace(progress, steps=roots, training=self._session is not None)
                    if self._phase is not _Phase.SETTLED:
                        self._guarded(self._between_steps)
        finally:
            self._loop.on_timed = None
            self._release_claim()

    def _record(
        self, shape: StepShape, drafting: DraftPlan, record: StepRecord, seconds: float
    ) -> None:
        self._written += record.tokens
        self._roots += len(record.advanced)
        self._phase_steps += 1
        self._idle_seconds += seconds
        if self._phase is _Phase.LOOKUP:
            self._corpus.watch(record.advanced)
        # A training is valued by the steps before it, which had the whole cache.
        if self._phase is not _Phase.TRAINING:
            self._workload.add(
                seconds,
                roots=shape.decoding,
                drafts=drafting.tokens,
                prefilled=shape.tokens - shape.decoding,
                emitted=record.tokens,
                first_tokens=shape.sampling - shape.decoding,
                by_head=bool(drafting.depth),
            )

    def _enter(self, phase: _Phase) -> None:
        self._phase, self._phase_steps, self._corpus = phase, 0, Corpus()
        self._idle_seconds = 0.0  # of steps, since a review last found the head in use
        if phase is not _Phase.TRAINING:
            self._workload = Workload(self._costs)

    def _guarded(self, action: Callable[[], object]) -> None:
        """Returns to lookup after any failure, unless that has ended a split model's ranks."""
        try:
            with on_device(self._target.device):
                action()
            return
        except Exception as error:  # Whatever went wrong with a head, lookup gives the same text.
            log.warning(
                "drafter=learn failed: %s",
                str(error) or repr(error),
                exc_info=not isinstance(error, BatchspecError | Incomplete | RuntimeError),
            )
            # A failure of rank 0's own may have ended the ranks, and would do so in every rerun.
            if self._costs.gpus > 1 and not isinstance(error, Incomplete):
                with _storage("record the failure"):
                    self._store.record_failure()
        # Only now is the error gone, whose traceback held the failed attempt's memory.
        self._settle()
        log.info("drafter=learn: back on suffix lookup")

    def _settle(self) -> None:
        self._session = None
        self._release_claim()
        self._enter(_Phase.SETTLED)
        with on_device(self._target.device):
            self._switch.restore()

    def _between_steps(self) -> None:
        if self._rows is not None and self._finished >= self._rows:
            return
        if self._session is not None and time.monotonic() >= self._next_slice:
            self._train()
        if time.monotonic() >= self._next_review:
            self._review()
            self._next_review = time.monotonic() + _REVIEW_SECONDS

    def _review(self) -> None:
        if self._phase is _Phase.TRAINING:
            with _storage("renew the claim to train"):
                self._store.renew()
            return
        self._corpus.settle(self._loop.scheduler.requests)
        if self._phase_steps < _FEWEST_STEPS or not self._workload.emitted:
            return
        if self._phase is _Phase.HEAD:
            if not is_idle(self._workload):
                self._idle_seconds = 0.0
            if self._decided(self._rule.drop(self._outlook(), self._idle_seconds)):
                self._settle()
        elif not self._take_saved_head():
            self._consider_training()
        self._workload.decay()

    def _outlook(self) -> Outlook:
        running = self._loop.scheduler.requests[: self._loop.scheduler.num_running]
        # This errs low: it counts nothing more for the running rows, and takes them as complete.
        begun = max(1, self._finished + min(self._running, len(running)))
        # A stream of unknown length is expected to go on for as long again.
        rows_left = begun if self._rows is None else max(0, self._rows - begun)
        tokens_left = rows_left * self._written / begun
        return Outlook(self._workload, tokens_left, self._written, sum(map(len, running)))

    def _decided(self, decision: Decision) -> bool:
        if decision.cause != self._logged:
            self._logged = decision.cause
            log.info("drafter=learn: %s", decision)
        return decision.act

    def _take_saved_head(self) -> bool:
        """Returns False only if the folder is known to hold no usable head."""
        head = build = None
        with _storage("read a saved head"):
            while build is None:
                if (head := self._store.find()) is None:
                    return False
                if not self._is_worth_taking(head):
                    return True
                try:
                    build = self._switch.prepare(self._store.load(head))
                except BatchspecError as error:
                    self._store.reject(head.attempt, error)
        if head is None or build is None:
            return True
        self._switch.use_head(build)
        self._enter(_Phase.HEAD)
        log.info("drafter=learn: drafting with the head in %s", self._store.where(head.attempt))
        return True

    def _is_worth_taking(self, head: SavedHead) -> bool:
        """Before the first step there is nothing to judge a head by, or to prefill again."""
        if not self._written:
            return True
        return self._decided(self._rule.switch(self._outlook(), head.histogram, rebuilding=False))

    def _consider_training(self) -> None:
        decision = self._rule.train(self._outlook())
        if decision.act:
            claimed = False
            with _storage("claim the training"):
                if failed := self._store.failed_attempt():
                    cause = f"not training, since that failed in {self._store.where(failed)}"
                    self._decided(Decision(False, cause, "delete that folder to try again"))
                elif not (claimed := self._store.claim()):
                    cause = "waiting for the head that another task trains"
                    self._decided(replace(decision, cause=cause))
            if not claimed:
                return
        if not self._decided(decision):
            return
        texts = self._corpus.texts(self._target.spec)
        room = self._switch.room(self._cache_can_shrink)
        session = TrainingSession(self._target, texts, decision.seconds, room, self._joint_pass)
        self._switch.leave_free(session.bytes)
        session.start()
        self._session = session
        self._enter(_Phase.TRAINING)

    def _train(self) -> None:
        assert self._session is not None
        self._loop.synchronize()
        began, outlook = time.monotonic(), self._outlook()
        self._session.run(_SLICE_SECONDS, outlook)
        now = time.monotonic()
        self._next_slice = now + (now - began) * _GENERATING_SHARE / (1 - _GENERATING_SHARE)
        if self._session.schedule.ended:
            head, self._session = self._session.head(), None
            self._finish_training(*head, outlook)

    def _finish_training(
        self, config: dict[str, Any], tensors: dict[str, Any], outlook: Outlook
    ) -> None:
        """Even a head that does not pay is saved, so that no other task trains another."""
        with _storage("save the head"):
            log.info("drafter=learn: the head is saved in %s", self._store.save(config, tensors))
        self._release_claim()
        histogram = config[provenance.KEY]["held_out"]["acceptance_histogram"]
        if self._decided(self._rule.switch(outlook, histogram, rebuilding=True)):
            files = HeadFiles(Config("the learned head", config), tensors)
            self._switch.use_head(self._switch.prepare(files))
            self._enter(_Phase.HEAD)
        else:
            self._settle()

    def _release_claim(self) -> None:
        with _storage("release the claim to train"):
            self._store.release()


@contextmanager
def _storage(purpose: str) -> Iterator[None]:
    """Logs a failure of the folder and goes on. If it lasts, the job's own writer reports it."""
    try:
        yield
    except (OSError, BatchspecError) as error:
        log.warning("drafter=learn could not %s: %s", purpose, error)
