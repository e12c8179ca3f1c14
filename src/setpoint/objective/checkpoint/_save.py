"""Takes the state apart by term. The keys are `<term>/<part>` and `<term>/<kind>.<field>`."""

from collections.abc import Iterable, Mapping

import numpy as np

from setpoint.objective._means import channels_in, sketches_in
from setpoint.objective._steering import Steering
from setpoint.objective.checkpoint._packing import Arrays, archive, sealed
from setpoint.objective.law import VERSION
from setpoint.objective.rules._rule import Array
from setpoint.objective.targets._evaluator import keeps_state
from setpoint.objective.targets._saving import Change

ByTerm = dict[str, Arrays]


def save(steering: Steering, tally: Array) -> Arrays:
    """The whole state, as a flat dict. Its arrays may be views, and must not be written into."""
    terms = by_term(steering, tally).items()
    flat = {f"{name}/{part}": array for name, parts in terms for part, array in parts.items()}
    return sealed({"steps": np.array(steering.steps, np.int64), **flat})


def by_term(steering: Steering, tally: Array) -> ByTerm:
    """Each term's parts. One with a number for each column ends in the term's shape."""
    layout, newest = steering.layout, steering.newest
    terms: list[Arrays] = [{} for _ in layout.names]

    def deal(slots: Iterable[int], parts: Mapping[str, Array]) -> None:
        """Give each of `slots` its own columns of `parts`, whose last axis is their columns."""
        last = 0
        for slot in slots:
            own = slice(last, last := last + layout.sizes[slot])
            for part, x in parts.items():
                key = part.format(kind=layout.rules[slot].kind)
                terms[slot][key] = x[..., own].reshape(x.shape[:-1] + layout.shapes[slot])

    under_way = {"in_flight": newest.channels(), "tally": channels_in(tally, layout.columns)}
    deal(range(len(terms)), steering.state() | under_way)
    deal(layout.set_slots, {"{kind}.weight": steering.scheduled[layout.set_slots]})
    weight, span, detail = steering.law.state()
    deal(layout.goal_slots, {"{kind}.weight": weight, "{kind}.span": span, "law": detail})
    for course in steering.courses:
        deal(course.slots, course.record._asdict())
        if course.slots.start < layout.scalars:
            deal(course.slots, {"history": course.history.tally})
        else:  # between steps the tally is 0, so a large goal loses nothing by rounding it
            own, history = terms[course.slots.start], course.history.tally
            own |= {"history": history, "tally": own["tally"].astype(history.dtype)}
    for slots, state in steering.states.items():
        deal(slots, {f"{{kind}}.{field}": np.moveaxis(x, 0, -1) for field, x in state.items()})
    for _, slots in layout.gradient_entries:
        for part, cells in ("sketch_in_flight", newest.cells()), ("sketch_tally", tally):
            deal(slots, {part: sketches_in(cells, layout.columns)[..., slots]})
    for slot, (own, target) in enumerate(zip(terms, steering.evaluator.followed, strict=True)):
        own["law_version"] = np.array(VERSION, np.int64)
        own["warned"] = np.array(steering.warned[slot], float)
        own["gradient_request"] = np.array(steering.requests.standing.get(slot, 0), float)
        change = Change.of(layout, slot, steering.evaluator.changed.get(slot))
        own["changed_target"] = np.array(change)
        if target is not None and keeps_state(target):
            own["target"] = archive(target.state_dict())
    return dict(zip(layout.names, terms, strict=True))
