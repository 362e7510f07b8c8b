"""How long a core takes over what it does, when copies overlap compute."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from pallas_kernels.analysis.cost import units
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.core.chips import Chip

Semaphore: TypeAlias = Hashable


class Route(NamedTuple):
    """Which ends of a copy are in HBM."""

    reads_hbm: bool
    writes_hbm: bool


READ = Route(reads_hbm=True, writes_hbm=False)
WRITE = Route(reads_hbm=False, writes_hbm=True)


@dataclasses.dataclass(eq=False)
class Work:
    """The core computes.

    Attributes:
      usage: what it does.
      block: all of the straight-line code that this is a part of, which decides how far the units overlap.
    """

    usage: Usage
    block: Usage


@dataclasses.dataclass(eq=False)
class Start:
    """The core starts a copy, and goes on. The copy moves `padding` bytes for each of its own `nbytes`."""

    semaphore: Semaphore
    nbytes: int
    route: Route
    padding: float = 1.0

    @property
    def hbm_bytes(self) -> float:
        return self.nbytes * self.padding * sum(self.route)


@dataclasses.dataclass(eq=False)
class Wait:
    """The core stands still until the semaphore's copies have moved `nbytes` more."""

    semaphore: Semaphore
    nbytes: int


Event: TypeAlias = Work | Start | Wait


class Cost(NamedTuple):
    """Of a whole kernel.

    Attributes:
      usage: the sum over its cores.
      seconds: the modelled time, which is that of its slower core.
      busy: the seconds for which each unit of its busier core works.
    """

    usage: Usage
    seconds: float
    busy: dict[str, float]


class Totals(NamedTuple):
    """Of some events. `serial_seconds` is their time if no copy overlaps any compute."""

    usage: Usage
    serial_seconds: float


def cost(cores: Sequence[Sequence[Event]], chip: Chip) -> Cost:
    """The cost of a kernel, given the events of each core."""
    of_cores = [totals(events, chip) for events in cores]
    busiest = max(of_cores, key=lambda core: core.serial_seconds).usage
    busy = units.busy_seconds(busiest, chip) | {"steps": units.overhead_seconds(busiest, chip)}
    return Cost(sum((core.usage for core in of_cores), NOTHING), kernel_seconds(cores, chip), busy)


def kernel_seconds(cores: Sequence[Sequence[Event]], chip: Chip) -> float:
    """The time of a kernel, given the events of each core."""
    return chip.rates.launch_seconds + max(seconds(events, chip) for events in cores)


def totals(events: Sequence[Event], chip: Chip) -> Totals:
    """Adds up some events."""
    usage = NOTHING
    hbm_bytes = 0.0
    serial_seconds = 0.0
    for event, count in collections.Counter(events).items():
        serial_seconds += count * duration(event, chip)
        if isinstance(event, Work):
            usage += event.usage * count
        elif isinstance(event, Start):
            hbm_bytes += count * event.hbm_bytes
    return Totals(usage + Usage(hbm_bytes=hbm_bytes), serial_seconds)


def duration(event: Event, chip: Chip) -> float:
    """How long work holds the core, or a copy holds HBM."""
    if isinstance(event, Work):
        return units.work_seconds(event.usage, event.block, chip)
    if isinstance(event, Start):
        return event.hbm_bytes / chip.sustained_bytes_per_second
    return 0.0


@dataclasses.dataclass(slots=True)
class _Copy:
    done_at: float
    unclaimed_bytes: int  # Those that no wait has taken yet.


def seconds(events: Sequence[Event], chip: Chip) -> float:
    """When a core is done. Its copies share one queue, and each arrives a latency after it has left that."""
    durations = {event: duration(event, chip) for event in set(events)}
    latency = chip.rates.latency_seconds
    in_flight: dict[Semaphore, collections.deque[_Copy]] = collections.defaultdict(collections.deque)
    now = 0.0
    queue_empties = -latency
    for event in events:
        if isinstance(event, Work):
            now += durations[event]
        elif isinstance(event, Start):
            queue_empties = max(queue_empties, now) + durations[event]
            in_flight[event.semaphore].append(_Copy(queue_empties + latency, event.nbytes))
        else:
            copies = in_flight[event.semaphore]
            wanted = event.nbytes
            while wanted > 0 and copies:
                oldest = copies[0]
                now = max(now, oldest.done_at)
                if oldest.unclaimed_bytes > wanted:
                    oldest.unclaimed_bytes -= wanted
                    break
                wanted -= copies.popleft().unclaimed_bytes
    return max(now, queue_empties + latency)
