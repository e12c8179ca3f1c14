"""`wrong-optimum`: training leads somewhere else than to the perfect prediction."""

from itertools import chain, islice

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.inputs._values import bounds, is_binary, is_whole, simplex_axis, spread
from setpoint.checks.inputs._variations import PERFECT, perfect
from setpoint.checks.running._trace import RESHAPES

_NEGATE = "A similarity or a likelihood is highest at its target: use `1 - x` or `-x`."
_REPEL = f"{_NEGATE} If it is meant to repel, pass that input through `sp.checks.as_data`."
_ALIGN = "Shift by one at most, and move an axis with `permute`: `reshape` keeps memory order."
_SIGNS = "Check the sign of that term. An objective must be negated to be a loss."
_IN_ORDER = RESHAPES - {"getitem"} | {"long", "one_hot", "ne", "sum", "softmax", "log_softmax"}
_HARMLESS = {"getitem", "pad", "roll", "clamp", "masked_fill", "div", "mean"}


def probe(case: Case) -> Findings:
    case.comparable()
    paired = sorted((role for role in case.roles.predictions if role.target), key=lambda r: r.pull)
    whole = (_at_target(case, role) for role in paired[:1])
    yield from islice(chain(*whole, _inverted_call(case), _at_reference(case), _against(case)), 1)
    if not case.roles.targets:
        raise CannotProbe("no input acts as a target")


def _at_target(case: Case, role: Prediction) -> Findings:
    (inputs, given, trace), roles = case.small, case.roles
    known = {*case.subject.predictions, role.target, *roles.targets, *(m.name for m in roles.masks)}
    # Another input may ask for it, as a negative advantage or the label of a pair does.
    others = [inputs[name] for term in trace.terms for name in term.sources - known]
    others = [tensor for tensor in others if tensor.numel() > 1]
    is_asked = any(role.link or role.class_axis or tensor.min() <= 0 for tensor in others)
    groups = not role.pull and trace.is_grouped(role.target)
    point = perfect(roles, inputs)[role.name] if groups else role.perfect(inputs, roles.masks)
    best = case.run(inputs | {role.name: point}, backward=False)
    # The loss may take only the complement of an input for its target.
    uses = {c.name for c in trace.calls if any(value.name == role.target for value in c.operands)}
    is_inverted = uses and uses <= {"rsub", "invert", "logical_not"}
    if (role.pull < 0 or groups) and best.total > given.total and not (is_asked or is_inverted):
        message = f"Training drives `{role.name}` away from `{role.target}`: the loss is "
        message += f"{best.value:.4g} where they agree, and {given.value:.4g} as given."
        is_sure = not (others or groups or _may_repel(case, role, best.value))
        yield finding("error" if is_sure else "warning", message, _REPEL, case.last_line, PERFECT)
    if role.pull >= 0 and not is_asked and is_whole(inputs[role.target]):
        yield from _other_classes(case, role, point, best.total)
    yield from _added_similarity(case, role, inputs | {role.name: point})


def _other_classes(case: Case, role: Prediction, point: Tensor, best: float) -> Findings:
    """Scores that are as confident as the right ones, and wrong, do as well or better."""
    (inputs, given, trace), (low, high) = case.small, bounds(point)
    (truth, known), slope = role.truth(inputs, case.roles.masks), given.gradients[role.name]
    if axis := role.class_axis or simplex_axis(truth):
        # It raises one score for each label, but not theirs. If the loss computes with either
        # first, or takes a slice of the classes, the labels may be meant for other scores.
        surplus = abs(float((slope < 0).sum() / truth[known].sum()) - 1)
        own = [c for c in trace.calls if len(c.sources) == 1 and c.name not in _IN_ORDER]
        is_read = all(call.name in _HARMLESS for call in own)
        is_read &= not role.pull and bool(slope.movedim(axis, 0).flatten(1).any(1).all())
        favoured = torch.full_like(point, low).masked_fill(slope < 0, high)
        if is_read and surplus < 0.3 and case.total({role.name: favoured}) < best - 0.3 * abs(best):
            message = f"The labels in `{role.target}` meet the scores of other positions."
            yield finding("warning" if surplus or own else "error", message, _ALIGN, case.last_line)
    elif is_binary(truth) and slope.any() and low < high and (role.bounded or role.link):
        flat = min(case.total({role.name: torch.full_like(point, value)}) for value in (low, high))
        if flat < best + 1e-4 * abs(given.total - best):
            message = "Predicting one class everywhere costs no more than being right."
            yield finding("warning", message, "Check the term of each class.", case.last_line)


def _may_repel(case: Case, role: Prediction, best: float) -> bool:
    """Whether it is no overlap, likelihood or similarity of signals, whose sign is beyond doubt."""
    inputs, given, trace = case.working
    names = {call.name for call in trace.calls}
    numbers = [*case.subject.arguments.values(), *(t.item() for t in inputs.values() if not t.ndim)]
    if len(given.terms) > 1 or any(isinstance(n, int | float) and n < 0 for n in numbers):
        return True
    if is_whole(inputs[role.target]):
        divisors = (value for call in trace.calls if call.name == "div" for value in call.live[1:])
        is_overlap = any(role.target in v.sources for v in divisors) and "rsub" not in names
        return not (is_overlap or (given.value < 0 and any(n.startswith("log") for n in names)))
    # Embeddings are pushed apart on purpose.
    is_map = inputs[role.name].ndim > 2 and names.isdisjoint(("cosine_similarity", "normalize"))
    return not ("log10" in names or (is_map and 0.5 < best < 1.01))


def _inverted_call(case: Case) -> Findings:
    """One of torch's losses is subtracted, or one of its log-likelihoods is added."""
    trace = case.record()
    terms = {value.call: value.slope for value in trace.summands() if value.slope is not None}
    for call in (call for call in trace.calls if call in terms):
        is_loss = call.name.endswith(("_loss", "kl_div", "cross_entropy", "with_logits"))
        wrong = terms[call] * ((call.name in ("log_sigmoid", "log_softmax")) - is_loss)
        if wrong.any() and wrong.min() >= 0:
            message = f"Training drives `{call.name}` {'up' if is_loss else 'down'}."
            yield finding("warning", message, _SIGNS, call.place)


def _added_similarity(case: Case, role: Prediction, right: dict[str, Tensor]) -> Findings:
    """One term of several rises to 1 at a perfect prediction, and is added to the loss."""
    terms = (trace := case.record()).summands(scalars=True)
    own = [v for v in terms if {role.name, role.target} <= v.sources and v.slope is not None]
    added = {value.call: value.data for value in own if not value.shape and value.slope > 0}
    best = case.record(right).calls if len(terms) > 1 and added else []
    for call, later in zip(trace.calls, best, strict=False):
        highs = (v.data for v in later.outputs if v.data is not None and later.place == call.place)
        if added.get(call, 1) < 0.97 and any(((high - 1).abs() < 0.01).all() for high in highs):
            message = f"One term is 1 where the prediction is right, and {added[call]:.3g} here."
            yield finding("warning", message, _NEGATE, call.place, PERFECT)


def _at_reference(case: Case) -> Findings:
    """The loss is highest where the prediction equals a reference, or a view that resembles it."""
    (inputs, _, trace), lead, masks = case.small, case.lead, {m.name for m in case.roles.masks}
    pred, predictions = inputs[lead], set(case.subject.predictions)
    rest = (n for n in case.subject.originals if n not in (lead, *case.roles.targets, *masks))
    for name, other in ((n, inputs[n]) for n in rest if inputs[n].shape == pred.shape):
        met = {source for v in trace.summands() if name in v.sources for source in v.sources}
        # Without a likeness, the other may be a negative, or be meant to differ.
        is_alike = torch.stack([pred, other.to(pred)]).reshape(2, -1).corrcoef()[0, 1] > 0.6
        if is_alike and pred.numel() > 15 and met - masks <= predictions | {name}:
            top, *sides = (case.total({name: pred + side * (other - pred)}) for side in (0, 1, -1))
            one, two = (top - side for side in sides)
            if one > 1e-6 * abs(top) and one / 2 < two < 2 * one:
                message = f"The loss is highest where `{lead}` equals `{name}`."
                yield finding("warning", message, _SIGNS, case.last_line, PERFECT)


def _against(case: Case) -> Findings:
    """A policy gradient lowers the log-probability of exactly the actions that did well."""
    inputs, slope = case.small.inputs, case.small.outcome.gradients[case.lead]
    is_policy = inputs[case.lead].max() <= 0 and slope.min() < 0 < slope.max()
    for name in case.subject.originals if is_policy and slope.count_nonzero() > 15 else ():
        gain = spread(inputs[name].to(slope), slope.shape)
        if gain is not None and torch.equal(slope * gain.sign(), slope.abs()):
            message = f"Training lowers `{case.lead}` wherever `{name}` is positive."
            yield finding("warning", message, f"{_SIGNS} For a cost, this is right.")
