"""A study's answer in plain words. The terminal, the HTML report and the leaderboard all show this one."""

import math
import shlex
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from tuner.report.explanation import SIMULATED, study_caveats
from tuner.report.exports import as_flag
from tuner.report.figures import Table
from tuner.report.fleet import Fleets, Range, fleets_of
from tuner.report.fleet_text import dollars, fleet_sentences
from tuner.report.leaderboard import Figure, checks_table, gain_figure, headline, setup_text, state_text
from tuner.search.confirmation import doubt_of, meets_min_gain, rounds_of, search_trial_of
from tuner.search.noise import FLOOR
from tuner.search.ranking import objective_value
from tuner.search.soundness import evidence_text
from tuner.search.standing import searched_gain, standing, starts_of
from tuner.search.verdict import missed_limit
from tuner.study.metrics import SUSTAINED
from tuner.study.names import (
    amount,
    check_text,
    in_objective,
    metric_name,
    objective_loads,
    quantity,
    reworded,
    sentence,
    slo_text,
)
from tuner.study.results import Gain, Study, Trial, Verdict, current_of
from tuner.study.space import BASELINE, Candidate
from tuner.study.wording import candidate_label, gain_text, interval_text, speed_interval

_Sides = tuple[Candidate, Candidate]
"""What is compared with, and what is compared."""


class Paste(NamedTuple):
    """The flags to deploy, under a label that says what to do with them."""

    label: str
    text: str


@dataclass
class Decision:
    """What to deploy, what it saves and why it is safe; or else what stands in the way.

    A part that does not apply is None or empty. Backticks in a sentence mark code.
    """

    headline: str
    sentence: str
    """Such as `Median response time fell from 771 to 536 ms with one request at a time.`"""
    setup: str
    """The model, vLLM's version and the hardware."""
    simulated: str | None
    """No other part says that a study is simulated."""
    caveats: list[str]
    config: str | None = None
    """The answer's config and tuned flags in a few words, unless it is the baseline."""
    detail: str | None = None
    """The gain in words, with its interval and what it rests on."""
    figures: list[Figure] = field(default_factory=list)
    saving: str | None = None
    paste: Paste | None = None
    """Only of an answer that changes the deployment."""
    soundness: str | None = None
    limits: str | None = None
    limit_rows: Table = field(default_factory=list)
    """The checks that `limits` speaks of."""
    not_fastest: str | None = None
    obstacle: str | None = None
    next_step: str | None = None
    remarks: list[str] = field(default_factory=list)
    trial: Trial | None = None
    """The ranked trial that stands for the answer, which may be the baseline. None without an answer."""

    @property
    def title(self) -> str:
        """The headline with the config, such as `Enable speculation: ngram k=4`."""
        return f"{self.headline}: {self.config}" if self.config else self.headline

    @property
    def grounds(self) -> list[str]:
        """The paragraphs between `detail` and `next_step`, in the order in which to read them."""
        parts = [self.obstacle, self.saving, self.limits, self.soundness, self.not_fastest, " ".join(self.remarks)]
        return [each for each in parts if each]


def decision_of(study: Study) -> Decision:
    """For a study in any state. It needs no timings."""
    decision = Decision(
        headline=headline(study),
        sentence=state_text(study),
        setup=setup_text(study).replace("+simulated", ""),
        simulated=SIMULATED if study.simulated else None,
        caveats=[reworded(study, each) for each in study_caveats(study) if each != SIMULATED],
    )
    if study.verdict is None:
        if study.state == "failed":
            _add_failure(decision, study)
        return decision
    if answer := study.compared.recommended:
        _add_answer(decision, study, study.verdict, answer)
    else:
        _add_no_answer(decision, study, study.verdict)
    if fleets := fleets_of(study):
        _add_saving(decision, study, fleets)
    decision.remarks += study.verdict.remarks or ()
    decision.caveats = [each for each in decision.caveats if each not in decision.remarks]
    return decision


def _add_failure(decision: Decision, study: Study) -> None:
    last = study.trials[-1] if study.trials else None
    again = f"{'submit' if study.upload else 'run'} the study again"
    if last and last.state == "failed" and last.candidate == BASELINE:
        decision.headline = "The baseline failed"
        decision.sentence = "The server failed without any speculation, so there is nothing to compare configs with."
        decision.obstacle = sentence(f"In trial {last.number}: {last.reason}")
        log = f"`spectune logs {study.spec.name} --trial {last.number}`"
        decision.next_step = f"Read {log}, mend `engine` or `trace` in the study file, and {again}."
    else:
        decision.next_step = f"Mend that and {again}. Finished trials are kept."


def _add_no_answer(decision: Decision, study: Study, verdict: Verdict) -> None:
    text = verdict.summary
    for part in filter(None, [*(verdict.remarks or ()), verdict.next_step]):
        text = text.replace(f" {part}", "", 1)
    for opening in ("No answer: ", "No answer yet: ", "Nothing meets the constraints. "):
        text = text.removeprefix(opening)
    decision.sentence, decision.next_step = sentence(reworded(study, text)), verdict.next_step
    if verdict.remarks is None and (found := missed_limit(study.spec, study.trials, verdict.name != "infeasible")):
        decision.sentence, decision.next_step = sentence(reworded(study, found[0])), found[1]
    # A limit that is missed is in the sentence already.
    if (nearest := study.featured) and not nearest.broken:
        _add_limits(decision, study, nearest, _label(nearest))


def _add_answer(decision: Decision, study: Study, verdict: Verdict, answer: Trial) -> None:
    decision.trial, featured = search_trial_of(study.trials, answer), study.featured or answer
    if verdict.remarks is None:
        decision.caveats.append(f"The stored verdict reads: {reworded(study, verdict.summary)}")
    _add_limits(decision, study, answer, "it" if answer.candidate != BASELINE else "the baseline")
    if answer.candidate == BASELINE and not study.changes:
        _add_leave_off(decision, study, featured)
        return
    current = current_of(study.trials)
    before = current.candidate if current and verdict.gain_vs_current else BASELINE
    if before == answer.candidate:
        decision.sentence = "The current config cannot stay, and no other config qualifies."
    else:
        gain = verdict.gain_vs_current or answer.gain
        opening = "" if study.changes else "Compared with no speculation, "
        _add_change(decision, study, featured, (before, answer.candidate), gain, opening)
        decision.figures += filter(None, [gain_figure(study)])
    if answer.candidate != BASELINE:
        decision.config = candidate_label(answer.candidate)
        rounds = [each for each in starts_of(study.trials, decision.trial) if each.state == "complete"]
        decision.soundness = evidence_text(study.trials, rounds or [answer])
        decision.not_fastest = _why_not_fastest(study, decision.trial)
    name = study.spec.name
    if not study.changes:
        decision.obstacle = f"No other config was shown to beat it by {_required(study)}."
        decision.next_step = _change_nothing(study)
        return
    decision.paste = _paste(study)
    decision.saving = "To count the GPUs and dollars that this saves, run a study with `spectune init --slo`."
    removal = "Remove `--speculative-config`. " * bool(study.spec.current and not study.recommended)
    decision.next_step = (
        f"{removal}`spectune recommend {name} --patch FILE` puts the answer in your deployment file, "
        f"and `spectune watch {name}` judges a canary."
    )


def _add_leave_off(decision: Decision, study: Study, nearest: Trial) -> None:
    """Say how the config that came nearest did, and what keeps it out."""
    label, gain = _label(nearest), nearest.gain
    unfit = nearest.reason if nearest.state != "pruned" or nearest.broken else None
    decision.sentence, decision.next_step = "No config that was tried qualifies.", _change_nothing(study)
    if gain:
        opening = f"With {label}, " if unfit else f"With the best config, {label}, "
        _add_change(decision, study, nearest, (BASELINE, nearest.candidate), gain, opening)
    if unfit:
        decision.obstacle = sentence(f"{label} cannot be deployed: {reworded(study, unfit)}")
        if nearest.broken and nearest.state != "disqualified" and meets_min_gain(study.spec, gain):
            decision.next_step = "Change nothing. If you can loosen that limit, do so and run a new study."
    elif meets_min_gain(study.spec, gain):
        decision.obstacle = "That could be noise between starts."
    elif gain and gain.ratio > 1:
        decision.obstacle = f"That is short of {_required(study)}."


def _add_change(
    decision: Decision, study: Study, featured: Trial, sides: _Sides, gain: Gain | None, opening: str
) -> None:
    """Say how the objective moved from one candidate to the other, in the starts that the gain rests on."""
    spec, pairs = study.spec, _paired_starts(study, featured, sides)
    metric, where = spec.objective.metric, objective_loads(spec)
    subject = metric_name(metric)
    other = "the server without speculation" if sides[0] == BASELINE else "the current config"
    if not pairs:
        if gain:
            decision.sentence = sentence(f"{opening}it is {gain_text(gain)} {other} {in_objective(spec)}")
        return
    if metric == SUSTAINED and len(spec.objective_weights) == 1:
        subject, where = "the rate that one replica sustains", f"at {slo_text(spec.slo_loads[spec.main_load])}"
    old, new = (math.prod(side) ** (1 / len(side)) for side in zip(*pairs, strict=True))
    moved = f"{'fell' if new < old else 'rose'} from {amount(metric, old)} to"
    moved = "stayed at" if amount(metric, old) == amount(metric, new) else moved
    decision.sentence = sentence(f"{opening}{subject} {moved} {quantity(metric, new)} {where}")
    if gain and gain.ratio:
        basis = "one start"
        if featured.role == "confirmation":
            basis = "one fresh start" if len(pairs) == 1 else f"{len(pairs)} fresh starts"
        bounds = interval_text(gain) if metric == SUSTAINED else speed_interval(gain)
        interval, words = f" (95% interval {bounds})" * bool(bounds), gain_text(replace(gain, low=None, high=None))
        decision.detail = f"That is {words.removeprefix('at ')} {other}{interval}, in {basis} of each."


def _paired_starts(study: Study, featured: Trial, sides: _Sides) -> list[tuple[float, float]]:
    """The objective of both candidates, in each of the featured trial's rounds that measured both."""
    starts = rounds_of(study.trials, featured) if featured.role == "confirmation" else [featured]
    pairs = []
    for start in (each for each in starts if each.against is not None):
        shared = [each for each in study.trials if start.against in (each.number, each.against)]
        values = {each.candidate.key: objective_value(study.spec, each) for each in [*shared, start]}
        old, new = (values.get(each.key) for each in sides)
        pairs += [(old, new)] if old is not None and new is not None else []
    return pairs


def _add_limits(decision: Decision, study: Study, trial: Trial, subject: str) -> None:
    # The baseline equals itself.
    checks = [each for each in trial.checks if trial.candidate != BASELINE or not each.kind.endswith("_vs_baseline")]
    decision.limit_rows = checks_table(study, trial, tightest=True) if checks else []
    if not checks:
        return
    worst = max(checks, key=lambda check: (check.met is False, check.violation))
    if all(check.met for check in checks):
        found = f"meets every limit{' that was measured' * (trial.state == 'pruned')}. The tightest"
    else:
        found = "misses a limit" if worst.met is False else "cannot be judged"
    decision.limits = sentence(f"{subject} {found}: {reworded(study, check_text(study.spec, worst))}")


def _add_saving(decision: Decision, study: Study, fleets: Fleets) -> None:
    sentences = fleet_sentences(study, fleets)
    is_objective = study.spec.objective.metric == SUSTAINED and list(study.spec.objective_weights) == [fleets.load]
    if is_objective and decision.detail and fleets.change and all(each.rate.high < math.inf for each in fleets.change):
        # The decision's own sentence has the two rates.
        sentences = sentences[1:]
    decision.saving = " ".join(sentences) or None
    if not (fleets.change and (saving := fleets.saving)):
        return
    old, new = (round(each.sizing.gpus.value) for each in fleets.change if each.sizing.gpus)
    verb = "saved" if new < old else "added"
    decision.figures.append(Figure(f"GPUs {verb}", f"{abs(old - new):,}", f"{new:,} in place of {old:,}"))
    if month := saving.get("usd_per_month"):
        decision.figures.append(Figure(f"{verb.capitalize()} a month", dollars(month.value), _between(month)))


def _between(month: Range) -> str:
    least, most = sorted((abs(month.low), abs(month.high)))
    if most == math.inf:
        return f"{dollars(least)} or more"
    return "at the study's price" if least == most else f"between {dollars(least)} and {dollars(most)}"


def _why_not_fastest(study: Study, chosen: Trial) -> str | None:
    """Why the config that led the search is not the recommended one."""
    spec, trials = study.spec, study.trials

    def lead(trial: Trial) -> float:
        if gain := searched_gain(spec, trial, chosen):
            return gain.ratio
        return trial.gain.ratio / chosen.gain.ratio if trial.gain and chosen.gain and chosen.gain.ratio else 0.0

    others = (each for each in trials if each.role != "confirmation" and each.candidate != chosen.candidate)
    if (fastest := max(others, key=lead, default=None)) is None or lead(fastest) <= 1:
        return None
    rounds = rounds_of(trials, fastest)
    last = (rounds or [fastest])[-1]
    if last.reason and (last.state != "pruned" or last.broken):
        why = f"{'in fresh starts ' * bool(rounds)}{reworded(study, last.reason)}"
    elif rounds and (doubt := doubt_of(last)):
        why = reworded(study, doubt)
    elif rounds:
        why = f"fresh starts {'refuted' if standing(spec, trials, fastest) == 'no_gain' else 'did not settle'} its lead"
    elif lead(fastest) < 1 + spec.objective.min_gain and (chosen.role == "current" or fastest.role == "tuning"):
        why = f"that is short of {_required(study)}"
    elif lead(fastest) * (1 - FLOOR) <= 1:
        why = "that is a tie, which goes to the config that leaves most KV cache, and then to the shallowest"
    elif any(check.marginal for check in fastest.checks):
        why = "it is so near a limit that noise could decide whether it meets it"
    else:
        why = "no fresh start has confirmed that"
    ahead = gain_text(Gain(spec.objective.metric, spec.objective_load, lead(fastest), None, None))
    return sentence(f"in the search {_label(fastest)} was {ahead} this config, but {why}")


def _paste(study: Study) -> Paste | None:
    words = [as_flag(study.recommended)] if study.recommended else []
    if not (words := [*words, *map(shlex.quote, study.engine_args)]):
        return None
    replaces = (study.spec.current and study.recommended) or study.engine_args
    return Paste(f"Add to `vllm serve`{', in place of the same flags' if replaces else ''}", " ".join(words))


def _change_nothing(study: Study) -> str:
    return f"Change nothing. `spectune drift {study.spec.name}` tells when the study is worth repeating."


def _required(study: Study) -> str:
    return f"the {study.spec.objective.min_gain * 100:g}% gain required"


def _label(trial: Trial) -> str:
    return f"{'' if trial.speculative_config else 'the '}{candidate_label(trial.candidate)}"
