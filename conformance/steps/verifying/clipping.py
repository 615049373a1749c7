"""Do the gradients reach the optimizer unscaled, and clipped as they should be?"""

import math

from conformance.results.finding import stated
from conformance.results.text import some
from conformance.spec import ClipNorm, ClipValue
from conformance.steps.comparing.plan import StepPlan
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design
from conformance.steps.verifying.handover import Handover
from conformance.steps.verifying.splits import SUMMED_OVER_DEVICES
from conformance.steps.verifying.witness import Training

_EPSILON = 1e-6  # PyTorch's clip adds it to the norm, and a clip by hand need not
_STATE_IT = 'state the clip, as in settings={"clip_norm": 1.0}; or, ' + by_design("clip")


def clipping(bench: Bench, draft: Draft) -> None:
    """Where the batches leave the limit untried, or hide the gradients' size, other sizes are planted."""
    training = bench.training
    if training.history.is_gathering and not bench.is_rescaled:
        draft.untested.append("the clip, as the optimizer gathers gradients over several steps")
        return
    if broken := [each for each in training.handovers if not math.isfinite(each.handed_length)]:
        cause = f"the gradients that reach the optimizer in step {broken[0].step} are not finite"
        draft.fail("update", ["gradients"], "not finite", cause)
        return
    _judge(bench, training, draft)
    clips = [each for each in training.handovers if each.clip]
    if draft.has("differs", "update"):
        return
    if not (clips or any(each.is_clipped_in_parts for each in training.handovers) or draft.untested):
        draft.untested.append("a clip, as none is stated or seen")
    if clips and (clip := clips[0].clip) and not any(each.is_binding for each in clips):
        size = 1 if isinstance(clip, ClipNorm) else bench.runner.size
        beyond = 4 * clip.limit * math.sqrt(size) * _factor(bench, training, clips[0])
        _judge(bench, bench.train(1, beyond), draft)
    elif bench.is_rescaled and training.handovers:
        first = training.handovers[0]
        limit = first.clip.limit if first.clip else first.handed_length
        _judge(bench, bench.train(1, limit / 4 * min(_factor(bench, training, first), 1)), draft)
    elif bench.is_rescaled:
        draft.untested.append("the gradients' scale, as a multiple of the returned loss is back-propagated")


def _factor(bench: Bench, training: Training, handover: Handover) -> float:
    """What is back-propagated, over what the step returns."""
    returned = training.history.losses[handover.step - 1]
    return handover.loss / returned if bench.is_rescaled and returned and not bench.declares("loss") else 1.0


def _judge(bench: Bench, training: Training, draft: Draft) -> None:
    handovers = [each for each in training.handovers if 0 < each.length < math.inf]
    for each in handovers:
        factor = _factor(bench, training, each)
        fits = (_is(bench, each, each.clip, x / factor, factor) for x in (each.length, *each.joint_lengths))
        if each.uneven:
            _uneven(each, draft)
        elif (isinstance(each.clip, ClipValue) and factor == 1) or any(fits):
            draft.rows.append(stated("update", "gradients", "agrees", step=each.step))
        elif cause := _cause(bench, each, factor, handovers):
            limit = each.clip.limit if isinstance(each.clip, ClipNorm) else math.inf
            norms = f"{each.handed_length:.4g}, where {min(each.length / abs(factor), limit):.4g} is due"
            message = f"they reach the optimizer with a norm of {norms}"
            draft.rows.append(stated("update", "gradients", "differs", message, each.step))
            draft.blame(cause)
        else:
            draft.untested.append("the clip, which settings= does not state, though the gradients shrink")
        if draft.has("differs", "update"):
            return


def _is(bench: Bench, handover: Handover, clip: object, length: float, factor: float = 1.0) -> bool:
    """Whether the optimizer got the gradients over `factor`, clipped as ones of this length would be."""
    unit = max(handover.unit, bench.eager.survey.unit if bench.is_rescaled else 0)
    handed = handover.handed_length / handover.length * factor
    limit = clip if isinstance(clip, ClipNorm) else None
    lengths = (abs(length), max(abs(length) - _EPSILON, 0))
    return any(StepPlan({}, limit, {"": x}, handover.terms, unit, handed).handed_rightly for x in lengths)


def _cause(bench: Bench, each: Handover, factor: float, handovers: list[Handover]) -> str:
    """Nothing, if a clip that was neither stated nor seen could be all there is to it."""
    scaled, ratio = each.length * each.scale, each.handed_length / each.length
    if each.scale != 1 and _is(bench, each, each.clip, scaled, 1 / each.scale):
        return "the optimizer gets gradients with the loss scale still in them: call scaler.step(optimizer)"
    if each.scale != 1 and each.clip and _is(bench, each, each.clip, scaled):
        return "the gradients are clipped before they are unscaled: call scaler.unscale_(optimizer) first"
    if each.frozen_length and _is(bench, each, each.clip, math.hypot(each.length, each.frozen_length)):
        return "the gradients of frozen parameters count in the clip's norm: clip after they are masked"
    if factor != 1 and _is(bench, each, each.clip, each.length):
        hint = "is it divided by the number of micro-batches twice, or not at all?"
        hint = SUMMED_OVER_DEVICES if round(factor, 1) == bench.eager.devices > 1 else hint
        return f"the gradient is {factor:.4g} times the derivative of the loss that the step returns: {hint}"
    if each.clip and _is(bench, each, None, each.length / factor, factor):
        return f"the clip to a norm of {each.clip.limit:g} has no effect on what the optimizer gets"
    if each.clip:
        return f"the gradients are clipped or scaled to a norm of {each.handed_length:.4g}, and not as stated"
    is_constant = all(_is(bench, x, None, x.length, 1 / ratio) for x in handovers)
    is_level = all(math.isclose(x.handed_length, each.handed_length, rel_tol=1 / 64) for x in handovers)
    if ratio * factor > 1 or (is_constant and not is_level):
        return f"the gradients are multiplied by {ratio * factor:.4g} on their way to the optimizer"
    return ""


def _uneven(each: Handover, draft: Draft) -> None:
    if each.is_stated and isinstance(each.clip, ClipNorm):
        cause = "the clip is not by the joint norm of all gradients, on all ranks"
        if each.is_clipped_in_parts:
            cause = "the clip is not given all of the optimizer's parameters at once"
        draft.fail("update", each.uneven, "not scaled as the others are", cause)
    elif isinstance(each.clip, ClipValue):
        cause = f"the gradients are not clamped to ±{each.clip.limit:g} between unscaling and the update"
        draft.fail("update", each.uneven, "not clamped", cause)
    elif each.is_clipped_in_parts:
        draft.untested.append("the clip, which takes the parameters in several groups")
    else:
        message = f"the step changes {some(each.uneven)} between backward() and the optimizer"
        draft.doubt("update", "gradients", message, _STATE_IT)
