"""Continues a loop on the allocator alone, from the requests of its last three iterations."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import cycle, groupby, pairwise
from typing import Any, NamedTuple

from dryfit.allocator.blocks import MIN_BLOCK
from dryfit.trace import events as ev
from dryfit.trace.events import Allocation, Event, Tag
from dryfit.trace.lifetime.history import ALLOCS, ENOUGH_TO_SEE, FREES, History
from dryfit.trace.lifetime.piles import bundle_bytes, pile_up, steady_rises
from dryfit.trace.timeline import Timeline

_FEWEST_ITERATIONS = 16
_BEYOND_CHANCE = 6  # further iterations over which sizes must go on rising evenly


class Skipped(NamedTuple):
    iterations: int  # fewer than were asked for if memory ran out
    exact: bool  # Every request of every iteration was accounted for.


class _Iteration(NamedTuple):
    """`requests` name an allocation by its ordinal, and a free by (iterations ago, ordinal)."""

    requests: list[tuple[str, Any]]
    born: list[Allocation]


class Repetition:
    """Where the last iterations of one loop began on one timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._tickets: deque[int] = deque(maxlen=ENOUGH_TO_SEE + 1)
        self._history: History | None = None
        self._rose_until = self._rose_for = 0

    def note_boundary(self) -> None:
        self.timeline.last_boundary = self.timeline.now
        self._tickets.append(self.timeline.now)
        self._history = None

    @property
    def is_known(self) -> bool:
        """Whether enough iterations are in the trace. Folding takes older ones out."""
        return len(self._tickets) > ENOUGH_TO_SEE and self._tickets[0] >= self.timeline.trace.whole_from

    @property
    def is_regular(self) -> bool:
        """Whether the iterations make the same requests, with sizes that are equal or grow evenly."""
        return self.is_known and _size_steps(_read(self._stretches())) is not None

    def history(self, steps_each: int) -> History:
        if self._history is None:
            timeline = self.timeline
            self._history = History.of(timeline) if steps_each else History(timeline.bounded_lines, {}, {}, [])
        return self._history

    def rise(self, steps_each: int) -> float:
        """The bytes that an iteration leaves on the device, on average."""
        history = self.history(steps_each)
        rises: dict[Allocation, float] = {
            each.latest: each.size_each * steps_each / each.period for each in history.piles
        }
        rises.update(steady_rises(self._stretches(), history))
        on_device = (each for each in rises if each.device != ev.HOST)
        return sum(rises[each] for each in on_device if not history.is_emptied(each, steps_each))

    def has_passing_rise(self, steps_each: int) -> bool:
        """Whether sizes rise evenly, and a skip would not go on with that."""
        if not self.is_known:
            return False
        iterations = _read(self._stretches())
        return _size_steps(iterations) is not None and _lasting_size_steps(iterations, steps_each) is None

    def has_settled(self, steps_each: int) -> bool:
        """Not while sizes rise that may do so by chance, as three batches of 10, 11 and 12 tokens."""
        if not any(_lasting_size_steps(_read(self._stretches()), steps_each) or ()):
            return True
        self._rose_for = self._rose_for + 1 if self._rose_until == self._tickets[-2] else 0
        self._rose_until = self._tickets[-1]
        return self._rose_for >= _BEYOND_CHANCE

    def skip(self, count: int, steps_each: int, max_events: int, between: Callable[[], None]) -> Skipped:
        """Account for `count` further iterations. Call at a boundary; `between` is called at each new one."""
        stretches, history = self._stretches(), self.history(steps_each)
        self._tickets.clear()
        iterations, steps = _read(stretches), count * steps_each
        size_steps = _lasting_size_steps(iterations, steps_each)
        piles = [each for each in history.piles if not history.is_emptied(each.latest, steps)]
        rises = steady_rises(stretches, history).items()
        gains = {each: rise * count for each, rise in rises if not history.is_emptied(each, steps)}
        can_repeat = size_steps is not None or (gains and _are_alike(iterations))
        if piles or not can_repeat:
            gains |= {each.latest: each.gain(history.step, steps) for each in piles}
            skipped = Skipped(pile_up(self.timeline, gains, count, history, steps_each), exact=False)
        else:
            repeater = _Repeater(self.timeline, iterations, size_steps, steps_each)
            repeater.learn_from(history, steps)
            skipped = repeater.run(count, max_events, between)
        self.note_boundary()
        return skipped

    def _stretches(self) -> list[list[Event]]:
        trace = self.timeline.trace
        return [trace.events[start - trace.folded : stop - trace.folded] for start, stop in pairwise(self._tickets)]


def _read(stretches: list[list[Event]]) -> list[_Iteration]:
    places: dict[Allocation, tuple[int, int]] = {}
    iterations = []
    for number, stretch in enumerate(stretches):
        requests: list[tuple[str, Any]] = []
        born: list[Allocation] = []
        for index, (action, subject) in enumerate(stretch):
            if action in ALLOCS:
                places[subject] = number, len(born)
                requests.append((action, len(born)))
                born.append(subject)
            elif action in FREES:
                made_in, ordinal = places.get(subject, (number - ENOUGH_TO_SEE, 0))
                is_delayed = action == ev.FREE and stretch[index + 1 : index + 2] != [(ev.COMPLETE, subject)]
                requests.append((ev.FREE, (ENOUGH_TO_SEE if is_delayed else number - made_in, ordinal)))
            elif action == ev.PHASE:
                requests.append((action, subject))
            elif action == ev.EMPTY_CACHE:
                requests.append((action, None))
        iterations.append(_Iteration(requests, born))
    return iterations


def _outline(iteration: _Iteration) -> list[Any]:
    """What two iterations must share. Frees that follow each other leave the same cache in any order."""
    return [
        sorted(subject.phase if action == ev.PHASE else subject or () for _, subject in run)
        if action not in ALLOCS
        else [(action, iteration.born[ordinal].stream) for _, ordinal in run]
        for action, run in groupby(iteration.requests, key=lambda request: request[0])
    ]


def _are_alike(iterations: list[_Iteration]) -> bool:
    """Whether they make the same requests, whatever their sizes."""
    first, second, third = iterations
    frees_older = any(action == ev.FREE and subject[0] > 1 for action, subject in third.requests)
    return not frees_older and len(first.born) == len(second.born) and _outline(second) == _outline(third)


def _size_steps(iterations: list[_Iteration]) -> list[int] | None:
    """How much each request grows from one iteration to the next, or None if the iterations are irregular."""
    if not _are_alike(iterations):
        return None
    sizes = [(a.nbytes, b.nbytes, c.nbytes) for a, b, c in zip(*(each.born for each in iterations), strict=True)]
    return [c - b for _, b, c in sizes] if all(0 <= b - a == c - b for a, b, c in sizes) else None


def _lasting_size_steps(iterations: list[_Iteration], steps_each: int) -> list[int] | None:
    """In training, sizes go on rising only where a tensor is joined onto. Other rises follow a schedule, which ends."""
    size_steps, last = _size_steps(iterations), iterations[-1]
    if size_steps is None or not steps_each or not any(size_steps):
        return size_steps
    outliving = (each for each, step in zip(last.born, size_steps, strict=True) if step and each.freed == ev.NEVER)
    return size_steps if any(each.tag.op == "aten.cat.default" for each in outliving) else None


class _Repeater:
    """Without `size_steps`, the sizes of the iterations that were seen take turns."""

    def __init__(
        self, timeline: Timeline, seen: list[_Iteration], size_steps: list[int] | None, steps_each: int
    ) -> None:
        *_, self.earlier, model = seen
        self.timeline, self.model, self.steps_each = timeline, model, steps_each
        self.varies, self.size_steps = size_steps is None, size_steps or [0] * len(model.born)
        self.turns = cycle(seen if self.varies else [model])
        frees = [subject for action, subject in model.requests if action == ev.FREE]
        self.carried = [ordinal for age, ordinal in frees if age]  # freed by the next iteration
        self.kept = set(range(len(model.born))) - {ordinal for _, ordinal in frees}  # never freed
        self.kept_sizes: dict[int, Iterator[int]] = {}  # by line, where they vary
        self.owed: Counter[Allocation] = Counter()  # the bytes of kept tensors that do not fill a bundle yet

    def learn_from(self, history: History, steps: int) -> None:
        ordinals = {ordinal for ordinal in self.kept if history.is_emptied(self.model.born[ordinal], steps)}
        self.kept -= ordinals
        self.model.requests.extend((ev.FREE, (0, ordinal)) for ordinal in sorted(ordinals))
        # Three iterations are too few for a mean.
        for line, by_step in history.kept.items() if self.varies else ():
            self.kept_sizes[line] = cycle([each.nbytes for made in by_step.values() for each in made])

    def run(self, count: int, max_events: int, between: Callable[[], None]) -> Skipped:
        timeline, originals = self.timeline, self.model.born
        changes = bool(self.kept) or any(self.size_steps)
        affordable = max(_FEWEST_ITERATIONS, max_events // max(len(self.model.requests), 1))
        # Where there are too many, one iteration stands for several and keeps as much as they would.
        stride = -(-min(count, self._iterations_until_full(count)) // affordable) if changes else 1
        previous, done, states = originals, 0, set[Any]()
        while done < count and not timeline.overrun_bytes and len(states) < affordable:
            advance = min(stride, count - done)
            done += advance
            previous = self._repeat(previous, done, advance)
            between()
            if not changes:
                state = timeline.allocator_state(), tuple(self._addresses(previous))
                if state in states:  # From here on the allocator only goes round.
                    done = count
                states.add(state)
        for ordinal in self.carried if previous is not originals else ():
            timeline.heirs[originals[ordinal]] = [previous[ordinal]]
        is_exact = stride == 1 and len(states) < affordable and not self.varies
        return Skipped(done if timeline.overrun_bytes else count, is_exact)

    def _addresses(self, born: list[Allocation]) -> list[int]:
        return [born[ordinal].address for ordinal in self.carried if born[ordinal].device != ev.HOST]

    def _iterations_until_full(self, otherwise: int) -> int:
        born, usable = self.model.born, self.timeline.usable_bytes
        rise = sum(born[ordinal].size for ordinal in self.kept if born[ordinal].device != ev.HOST)
        rise += sum(self.size_steps[ordinal] for ordinal in self.carried if born[ordinal].device != ev.HOST)
        return (usable - self.timeline.allocated_bytes) // rise + 1 if rise and usable else otherwise

    def _repeat(self, previous: list[Allocation], number: int, advance: int) -> list[Allocation]:
        timeline, originals, kept, size_steps = self.timeline, self.model.born, self.kept, self.size_steps
        born, turn = list[Allocation](), next(self.turns).born
        for action, subject in self.model.requests:
            if action == ev.FREE:
                timeline.release((previous if subject[0] else born)[subject[1]])
            elif action in ALLOCS:
                original = originals[subject]
                nbytes = turn[subject].nbytes + number * size_steps[subject]
                if subject in kept and (sizes := self.kept_sizes.get(id(original.tag.frames))):
                    nbytes = next(sizes)
                born.append(timeline.allocate_like(original, nbytes))
                if subject in kept:
                    timeline.heirs.setdefault(original, []).append(born[-1])
                    self._keep_more(original, nbytes, advance - 1)
                if size_steps[subject]:
                    born[-1].tag = _grown(self.earlier.born[subject].tag, original.tag, number)
            elif action == ev.PHASE:
                timeline.mark(subject.step + number * self.steps_each, subject.phase)
            else:
                timeline.empty_cache()
        return born

    def _keep_more(self, original: Allocation, nbytes: int, count: int) -> None:
        """What the iterations in between keep."""
        if original.device == ev.HOST:
            size, bundle = nbytes, nbytes * count
        else:
            size = -(-nbytes // MIN_BLOCK) * MIN_BLOCK
            bundle = size and bundle_bytes(size)
        if bundle:
            bundles, self.owed[original] = divmod(self.owed[original] + count * size, bundle)
            self.timeline.heirs[original] += [self.timeline.allocate_like(original, bundle) for _ in range(bundles)]


def _grown(earlier: Tag, last: Tag, iterations: int) -> Tag:
    shape = tuple(size + (size - before) * iterations for before, size in zip(earlier.shape, last.shape, strict=False))
    return Tag(last.op, shape, *last[2:])
