"""One model's comparison: choose each peer's settings, then let the servers take turns."""

import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.contenders import NAMES, Setup, launches
from benchmarks.results import ModelResults, Results, Series, Start, Trial
from benchmarks.servers import MODEL_ID, Fleet, Launch
from benchmarks.workloads import BenchmarkError, Shape, Workload, run_shape
from ullage_client.load.targets import Trace

_WARM_UP = Shape(16, 4)
# vLLM's processes spin for a second after their last message, which would slow whoever came next.
_VLLM_SPIN_SECONDS = 1.2
# These start one at a time, so that their start can be timed. The others start together.
_TIMED_ALONE = ("ullage", "llama", "llama-q8")


class Contest:
    def __init__(self, setup: Setup, fleet: Fleet, results: Results, report: Callable[[str], None]) -> None:
        """`report` is called with a line whenever `results` has grown."""
        self._setup = setup
        self._fleet = fleet
        self._results = results
        self._found = results.models.setdefault(setup.model, ModelResults())
        self._report = report
        self._chosen: dict[str, list[Launch]] = {}  # by workload

    def prepare(self, contenders: list[str], workloads: list[Workload]) -> None:
        trial_runs: dict[tuple[Launch, Shape], list[Trace]] = {}
        for workload in workloads:
            fields = [launches(contender, workload, self._setup) for contender in contenders]
            self._chosen[workload.name] = [self._best(each, workload, trial_runs) for each in fields if each]
        self._fleet.keep_only([])

        needed = [launch for chosen in self._chosen.values() for launch in chosen]
        firsts = {launch.contender: launch for launch in reversed(needed)}
        groups = [[firsts[name]] for name in _TIMED_ALONE if name in firsts]
        groups.append([launch for name, launch in firsts.items() if name not in _TIMED_ALONE])
        for group in groups:
            for launch, seconds in self._start(group).items():
                self._found.starts[launch.contender] = Start(seconds, alone=len(group) == 1)
                self._report(f"{NAMES[launch.contender]} first answered after {seconds:.1f} s")
        self._start(needed)

    def run(self, workload: Workload, round_count: int, budget_seconds: float) -> None:
        order = list(self._chosen[workload.name])
        series = {launch.contender: Series(launch.settings) for launch in order}
        self._found.workloads[workload.name] = series
        timed_seconds = 0.0
        for number in range(1, round_count + 1):
            for launch in order:
                own = series[launch.contender]
                if own.error:
                    continue
                try:
                    rate, seconds = self._turn(launch, workload, number)
                    own.tokens_per_second.append(rate)
                    timed_seconds += seconds
                except BenchmarkError as error:
                    own.error = str(error)
                if launch.contender == "vllm":
                    time.sleep(_VLLM_SPIN_SECONDS)
                outcome = own.error or f"{own.tokens_per_second[-1]:.1f} tokens/s"
                self._report(f"{workload.name}, round {number}, {NAMES[launch.contender]}: {outcome}")
            order.reverse()  # so that a steady drift favours nobody
            if timed_seconds * (number + 1) / number > budget_seconds:
                return

    def measure_idle(self) -> None:
        shares = {launch.contender: share for launch, share in self._fleet.idle_core_shares().items()}
        self._found.idle_core_shares |= shares
        self._report("Idle: " + ", ".join(f"{NAMES[name]} {share:.1%}" for name, share in shares.items()))

    def _start(self, group: list[Launch]) -> dict[Launch, float]:
        started = {}
        for launch, outcome in self._fleet.start(group).items():
            if isinstance(outcome, BenchmarkError):
                self._report(f"{NAMES[launch.contender]} ({launch.settings}) did not start: {outcome}")
            else:
                started[launch] = outcome
        return started

    def _best(
        self, field: list[Launch], workload: Workload, trial_runs: dict[tuple[Launch, Shape], list[Trace]]
    ) -> Launch:
        """A trial that is in the results already, from an earlier model or run, is not repeated."""
        if len(field) == 1:
            return field[0]
        contender, trials = field[0].contender, self._results.trials.setdefault(workload.name, {})
        if contender not in trials:
            self._start(field)
            rates = {}
            for launch in field:
                key = (launch, workload.trial)
                if key not in trial_runs:
                    self._ask(launch, _WARM_UP, workload, "warm-up")
                    trial_runs[key] = self._ask(launch, workload.trial, workload, f"trial {workload.trial}")
                rates[launch.settings] = workload.tokens_per_second(trial_runs[key])
            trials[contender] = Trial(self._setup.model, rates)
            listing = "; ".join(f"{settings}: {rate:.1f}" for settings, rate in rates.items())
            self._report(f"{workload.name}, trial: {listing}")
        return max(field, key=lambda launch: trials[contender].tokens_per_second[launch.settings])

    def _turn(self, launch: Launch, workload: Workload, number: int) -> tuple[float, float]:
        """The figure, and the seconds that it took."""
        if workload.reuses_prompt:
            prompts = workload.name
            self._ask(launch, replace(workload.shape, output_tokens=1), workload, prompts)
        else:
            prompts = f"{workload.name} {number}"
            self._ask(launch, _WARM_UP, workload, "warm-up")
        began_at = time.perf_counter()
        traces = self._ask(launch, workload.shape, workload, prompts)
        return workload.tokens_per_second(traces), time.perf_counter() - began_at

    def _ask(self, launch: Launch, shape: Shape, workload: Workload, prompts: str) -> list[Trace]:
        return run_shape(self._fleet.url(launch), MODEL_ID, shape, workload.sampling, prompts)
