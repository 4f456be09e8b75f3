"""One model's comparison at one width: choose each peer's settings, then let the servers take turns."""

import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.contenders import NAMES, OURS, Setup, launches
from benchmarks.results import Limits, Rounds, Series, WidthResults
from benchmarks.servers import MODEL_ID, Fleet, Launch
from benchmarks.workloads import BenchmarkError, Shape, Workload, run_shape
from ullage_client.load.targets import Trace

_WARM_UP = Shape(16, 4)
# vLLM's processes spin for a second after their last message, which would slow whoever came next.
_VLLM_SPIN_SECONDS = 1.2
_OUTPACED_SHARE = 2 / 3  # of the fastest peer's figure. The slowest peer's turns would take most of a run


def _retire_outpaced(series: dict[str, Series]) -> None:
    peers = [each for name, each in series.items() if name != OURS and each.tokens_per_second]
    for each in peers:
        fastest = max(peer.tokens_per_second[0] for peer in peers)
        each.outpaced = each.tokens_per_second[0] < _OUTPACED_SHARE * fastest


class Contest:
    def __init__(
        self, setup: Setup, fleet: Fleet, found: WidthResults, report: Callable[[str], None]
    ) -> None:
        """`report` is called with a line whenever `found` has grown."""
        self._setup = setup
        self._fleet = fleet
        self._found = found
        self._report = report

    def choose_settings(self, workload: Workload) -> list[Launch]:
        """Each server at its best. A trial that is in the results already is not repeated."""
        return [self._best(field, workload) for field in launches(workload, self._setup)]

    def run(self, workload: Workload, limits: Limits | None, round_count: int, budget_seconds: float) -> None:
        order = self.choose_settings(workload)
        self._fleet.keep_only(order)
        series = {launch.contender: Series(launch.settings) for launch in order}
        self._found.workloads[workload.name] = Rounds(workload.title, limits, series)
        for launch in order:
            try:
                if seconds := self._start(launch):
                    self._found.first_answer_seconds[launch.contender] = seconds
                    self._report(f"{NAMES[launch.contender]} first answered after {seconds:.1f} s")
            except BenchmarkError as error:
                series[launch.contender].error = str(error)
                self._report(f"{NAMES[launch.contender]} did not start: {error}")

        timed_seconds = 0.0
        for number in range(1, round_count + 1):
            for launch in order:
                own = series[launch.contender]
                if own.error or own.outpaced:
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
            if number == 1:
                _retire_outpaced(series)
            order.reverse()  # so that a steady drift favours nobody
            if timed_seconds * (number + 1) / number > budget_seconds:
                return

    def measure_idle(self) -> None:
        shares = {launch.contender: share for launch, share in self._fleet.idle_core_shares().items()}
        self._found.idle_core_shares |= shares
        self._report("Idle: " + ", ".join(f"{NAMES[name]} {share:.1%}" for name, share in shares.items()))

    def _start(self, launch: Launch) -> float | None:
        """The seconds to its first answer, unless it was running."""
        outcome = self._fleet.start([launch]).get(launch)
        if isinstance(outcome, BenchmarkError):
            raise outcome
        return outcome

    def _best(self, field: list[Launch], workload: Workload) -> Launch:
        if len(field) == 1:
            return field[0]
        rates = self._found.trials.setdefault(workload.name, {}).setdefault(field[0].contender, {})
        for launch in field:
            if launch.settings in rates:
                continue
            self._fleet.keep_only([])  # each holds its own copy of the weights
            self._start(launch)
            self._ask(launch, _WARM_UP, workload, "warm-up")
            rate = workload.tokens_per_second(self._ask(launch, workload.trial, workload, "trial"))
            rates[launch.settings] = rate
            self._report(f"{workload.name}, trial, {NAMES[launch.contender]} {launch.settings}: {rate:.1f}")
        return max(field, key=lambda launch: rates[launch.settings])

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
