"""What a study concludes from its trials."""

import math
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from tuner.search.budget import CONFIRMATION_STARTS
from tuner.search.confirmation import (
    baseline_misses,
    doubt_of,
    infeasible_baseline,
    is_unusable,
    meets_min_gain,
    rounds_of,
)
from tuner.search.contenders import to_confirm
from tuner.search.noise import MIN_PAIRS, PRIOR, measured_noise
from tuner.search.outlook import more_starts_could_settle
from tuner.search.ranking import objective_value, ranked
from tuner.search.soundness import evidence_text
from tuner.search.standing import inverse, rivals_of, searched_gain, standing, starts_of, unbeaten_rivals, unfit_current
from tuner.study.metrics import LATENCY_METRICS, SUSTAINED
from tuner.study.names import in_objective, objective_name, sentence
from tuner.study.results import Check, Gain, Trial, Verdict, VerdictName, baseline_of, current_of
from tuner.study.schema import LONGEST_STEP_S, StudySpec
from tuner.study.space import BASELINE, SpeculativeConfig, drafter_of
from tuner.study.wording import (
    candidate_label,
    config_label,
    counted,
    drafter_label,
    gain_text,
    number_text,
    ratio_text,
)

_RAISE = "Raise the budget and run again."
# A limit that is still missed by this factor is not worth more starts.
_OUT_OF_REACH = 3


def baseline_problem(spec: StudySpec, trials: list[Trial]) -> str | None:
    """Why no candidate could be judged against this baseline, so that none need be started."""
    baseline = baseline_of(trials)
    if baseline is None:
        return f"the baseline cannot be used: {trials[-1].reason}"
    if objective_value(spec, baseline) is None:
        return f"{objective_name(spec)} was not measured on the baseline; choose another objective"
    if unknown := [check for check in baseline.checks if check.met is None]:
        return f"{unknown[0].text} on the baseline; remove that constraint, or make the engine report it"
    return None


def decide(
    spec: StudySpec,
    trials: list[Trial],
    pending: SpeculativeConfig | None = None,
    refused: Sequence[SpeculativeConfig] = (),
    passed_over: Sequence[str] = (),
) -> Verdict:
    """The verdict on a study's trials.

    `pending` is a config that could change the answer and had no start. The engine cannot run those `refused`.
    `passed_over` are sentences on the drafters that needed no start.
    """
    verdict = _from_measurements(spec, trials)
    verdict = _too_early(spec, verdict, trials, pending) or verdict
    remarks = [_current_text(spec, trials, verdict), _reuse_text(trials, verdict)]
    if verdict.name != "inconclusive":
        # An answer speaks only for the configs that were measured.
        started = {drafter_of(trial.speculative_config) for trial in trials if trial.state != "interrupted"}
        remarks += [unmeasured_text(trials), *passed_over, _tuning_text(spec, trials, verdict)]
        if unfit := dict.fromkeys(drafter_label(config) for config in refused if drafter_of(config) not in started):
            remarks.append(f"{', '.join(unfit)} could not be measured: `spectune check` says why.")
        if pending and drafter_of(pending) not in started:
            remarks.append(f"The budget ended before {drafter_label(pending)} was measured.")
    elif verdict.trial is not None and not any(each.role == "tuning" for each in trials):
        remarks.append(_tuning_text(spec, trials, verdict))
    added = [each for each in remarks if each]
    return replace(verdict, summary=" ".join([verdict.summary, *added]), remarks=(*(verdict.remarks or ()), *added))


def _no_answer(trial: Trial | None, finding: str, next_step: str, name: VerdictName = "inconclusive") -> Verdict:
    return Verdict(name, trial.number if trial else None, f"{finding} {next_step}", next_step=next_step)


def _current_text(spec: StudySpec, trials: list[Trial], verdict: Verdict) -> str | None:
    """What is known against the current config, even if it is not known what should replace it."""
    if unfit := unfit_current(trials):
        return f"The current config, {_label(unfit)}, cannot stay: {unfit.reason}."
    current = current_of(trials)
    if current and verdict.name == "inconclusive" and standing(spec, trials, current) == "no_gain":
        return f"Meanwhile, {_beaten_text(spec, trials, current)}."
    return None


def _beaten_text(spec: StudySpec, trials: list[Trial], current: Trial) -> str:
    faster = inverse(starts_of(trials, current)[-1].gain)
    return f"the baseline is {gain_text(faster)} {_name(current)} {in_objective(spec)}" if faster else ""


def _too_early(
    spec: StudySpec, verdict: Verdict, trials: list[Trial], pending: SpeculativeConfig | None
) -> Verdict | None:
    """The verdict if it is too early to say that no config of the space qualifies."""
    if verdict.name in ("enable", "inconclusive"):
        return None
    nearest = None if verdict.trial is None else trials[verdict.trial]
    misses, always = baseline_misses(trials)
    if pending:
        untried = f"budget ended before {config_label(pending)} was tried."
        if verdict.name == "infeasible" and (found := missed_limit(spec, trials, untried=True)):
            return _no_answer(nearest, f"No answer yet: {found[0]} The {untried}", found[1])
        return _no_answer(nearest, f"No answer yet: nothing that was measured qualifies, but the {untried}", _RAISE)
    rests_on_baseline = verdict.name != "keep" and not verdict.engine_args
    if rests_on_baseline and misses and not infeasible_baseline(trials, clearly=True):
        how = "may or may not meet the constraints" if always else "met the constraints in only some of its starts"
        finding = f"no config qualifies, and the baseline {how}. In trial {misses[-1].number}, {misses[-1].reason}."
        return _no_answer(nearest, f"No answer: {finding}", "Run a new study with more requests, or with more slack.")
    return None


def missed_limit(spec: StudySpec, trials: list[Trial], untried: bool) -> tuple[str, str] | None:
    """The obstacle and the next step, if the baseline clearly misses a limit and so does every measured config.

    With `untried`, the budget ended before the search did.
    """
    tried = [each for each in trials if each.role != "confirmation" and each.candidate != BASELINE]
    tried = [each for each in tried if each.state != "interrupted"]
    measured = [(rounds_of(trials, each) or [each])[-1] for each in tried if objective_value(spec, each) is not None]
    unmet = infeasible_baseline(trials, clearly=True)
    if not unmet or (tried and not measured) or not all(each.broken for each in measured):
        return None
    nearest = min([unmet, *measured], key=lambda trial: max(check.violation for check in trial.broken))
    finding = f"the baseline itself misses a limit: {unmet.reason}."
    if nearest is not unmet:
        finding += f" The nearest miss is {_label(nearest)}: {nearest.reason}."
    elif measured:
        finding += " No config that was measured comes nearer."
    worst = max(nearest.broken, key=_factor)
    if worst.load in spec.slo_loads and not worst.limit:
        change = "loosen the SLO or give each replica more GPUs"
    elif worst.metric in LATENCY_METRICS and worst.kind == "max":
        change = "loosen that limit, lighten that load or give each replica more GPUs"
    else:
        change = "loosen that limit"
    if untried and _factor(worst) < _OUT_OF_REACH:
        return finding, f"Raise the budget and run again; or {change}, and run a new study."
    return finding, f"{change[0].upper()}{change[1:]}, and run a new study."


def _factor(broken: Check) -> float:
    """By how many times a limit is missed."""
    if broken.kind.startswith("max") or not broken.limit:
        return 1 + broken.violation
    return broken.limit / broken.value if broken.value else math.inf


def _from_measurements(spec: StudySpec, trials: list[Trial]) -> Verdict:
    baseline, problem = baseline_of(trials), baseline_problem(spec, trials)
    if baseline is None or problem:
        return Verdict("inconclusive", None, f"No answer: {problem}.")
    current, unfit = current_of(trials), unfit_current(trials)
    if spec.current and not current:
        return _no_answer(
            None,
            "No answer: the current config could not be measured, so nothing can be compared with it: "
            f"{trials[-1].reason}.",
            "Mend that, raise the budget and run again, or run a new study without `current`.",
        )
    candidates = [trial for trial in ranked(spec, trials) if trial.role == "search"]
    measured = [trial for trial in candidates if objective_value(spec, trial) is not None]
    if contenders := to_confirm(spec, trials):
        return _by_confirmation(spec, trials, contenders)
    if unscaled := [
        trial for trial in measured if trial.feasible and trial.gain is None and objective_value(spec, trial)
    ]:
        finding = f"No answer: the baseline's {objective_name(spec)} is 0, so there is no ratio."
        return _no_answer(unscaled[0], finding, "Choose another objective.")
    unmet = infeasible_baseline(trials)
    if unjudged := [trial for trial in measured if trial.unjudged and (unmet or meets_min_gain(spec, trial.gain))]:
        finding = f"No answer: for {_label(unjudged[0])}, {unjudged[0].reason}."
        return _no_answer(unjudged[0], finding, "Remove that constraint to judge it.")
    # A config that sheds requests was measured; one that never started, or that the client throttled, was not.
    rejected = [trial for trial in candidates if trial.state == "disqualified" and not trial.throttled]
    if not measured and not rejected and (candidates or not current):
        return _nothing_measured(spec, trials, candidates)
    if current and not unfit:
        return _keep_or_turn_off(spec, trials, current)
    # A config that went through a confirmation is what that showed it to be.
    measured = [(rounds_of(trials, trial) or [trial])[-1] for trial in measured]
    if unmet:
        misses = [trial for trial in [unmet, *measured, unfit] if trial and trial.broken]
        nearest = min(misses, key=lambda trial: max(check.violation for check in trial.broken))
        finding, next_step = missed_limit(spec, trials, untried=False) or (
            f"the nearest miss is {_label(nearest)}: {nearest.reason}.",
            "Loosen that limit, and run a new study.",
        )
        return _no_answer(nearest, f"Nothing meets the constraints. {sentence(finding)}", next_step, "infeasible")
    if unfit:
        summary = f"{_off(spec)}. {_runner_up_text(spec, trials, None)}".rstrip()
        return Verdict("leave_off", unfit.number, summary, gain_vs_current=inverse(unfit.gain))
    return _leave_off(spec, measured, rejected)


def unmeasured_text(trials: list[Trial]) -> str | None:
    """A sentence on the candidates that failed or were throttled, if any."""
    tried = [trial for trial in trials if trial.role == "search" and trial.state not in ("running", "interrupted")]
    lost = [trial for trial in tried if trial.state == "failed" or trial.throttled]
    methods = ", ".join(dict.fromkeys((trial.speculative_config or {})["method"] for trial in lost))
    return f"{len(lost)} of {counted(len(tried), 'candidate')} could not be measured ({methods})." if lost else None


def _tuning_text(spec: StudySpec, trials: list[Trial], verdict: Verdict) -> str | None:
    """Why no tuned flags come with the answer."""
    if not spec.engine.tune or verdict.engine_args:
        return None
    if not (tuned := [each for each in trials if each.role == "tuning" and each.state != "interrupted"]):
        return "The budget left no room for `engine.tune`."
    if all(each.state == "failed" for each in tuned):
        return f"No flags of `engine.tune` could be measured. For {_label(tuned[0])}: {tuned[0].reason}."
    sets = counted(len({each.candidate.engine_args for each in tuned}), "set")
    return f"Of {sets} of tuned flags, none was shown to add enough."


def _by_confirmation(spec: StudySpec, trials: list[Trial], contenders: list[Trial]) -> Verdict:
    if held := [trial for trial in contenders if standing(spec, trials, trial) == "holds"]:
        return _recommend(spec, trials, held[0])
    leader = contenders[0]
    if is_unusable(trials[-1]):
        return _unusable(trials, leader)
    if not (rounds := rounds_of(trials, leader)):
        return _no_answer(
            leader,
            f"No answer yet: {_claim(spec, trials, leader, leader)}, but the budget ended before that was confirmed.",
            f"Make room for {_round_size(spec, trials, leader)} more starts and run again.",
        )
    trial, found = rounds[-1], standing(spec, trials, leader)
    if found == "unscored":
        doubt = "but no scoring has shown its answers to be sound"
    elif found == "doubt":
        doubt = f"but {doubt_of(trial)}"
    elif (unmet := infeasible_baseline(trials)) and not unbeaten_rivals(spec, trials, leader):
        doubt = f"and without speculation {unmet.reason}"
    else:
        doubt = _noise_text(trial)
    finding = f"No answer yet: {_claim(spec, trials, leader, trial)}, {doubt}."
    return _no_answer(trial, finding, f"{_fix(spec, trials, leader)}.")


def _unusable(trials: list[Trial], leader: Trial) -> Verdict:
    last = trials[-1]
    whose = "" if last.candidate in (BASELINE, leader.candidate) else f"for {_label(last)}, "
    finding = f"No answer yet: {_label(leader)} could not be confirmed, since {whose}{last.reason}."
    return _no_answer(leader, finding, "Mend that, raise the budget and run again.")


def _noise_text(trial: Trial) -> str:
    return "which could still be noise" if trial.gain and trial.gain.low else f"from fewer than {MIN_PAIRS} requests"


def _round_size(spec: StudySpec, trials: list[Trial], leader: Trial) -> int:
    return CONFIRMATION_STARTS + len(unbeaten_rivals(spec, trials, leader))


def _fix(spec: StudySpec, trials: list[Trial], leader: Trial) -> str:
    """What it would take to settle the leader's standing."""
    fix = f"Make room in the budget for {_round_size(spec, trials, leader)} more starts and run again"
    if (found := standing(spec, trials, leader)) == "unscored":
        return fix
    if not more_starts_could_settle(spec, trials, leader):
        marginal = found == "doubt" and any(check.marginal for check in rounds_of(trials, leader)[-1].checks)
        # A rate search whose steps end by the clock gains nothing from more requests.
        load = next(each for each in spec.loads if each.name == spec.main_load)
        more = "a longer `duration_s` at the SLO" if load.slo and load.duration_s < LONGEST_STEP_S else "more requests"
        fix = f"Run a new study with {more}{', or with more slack in that limit' * marginal}"
    if (noise := measured_noise(trials).deviation) > PRIOR:
        fix += f". Starts of one config differ by about {noise:.0%}, so a quieter machine would help"
    return fix


def _claim(spec: StudySpec, trials: list[Trial], leader: Trial, trial: Trial) -> str:
    """How `trial`, a start of the leader's candidate, compares with the baseline and the rivals not yet beaten."""
    claims = [_over_baseline(spec, trial)] if trial.gain else []
    for rival in unbeaten_rivals(spec, trials, leader):
        if gain := _over(spec, trial, rival):
            claims.append(f"{gain_text(gain)} {_name(rival)}")
    return f"{_label(trial)} is {' and '.join(claims) or 'feasible'}"


def _over(spec: StudySpec, trial: Trial, rival: Trial) -> Gain | None:
    confirmed = trial.role == "confirmation"
    return trial.rival_gains.get(rival.candidate.key) if confirmed else searched_gain(spec, trial, rival)


def _over_baseline(spec: StudySpec, trial: Trial) -> str:
    return f"{gain_text(trial.gain)} the baseline {in_objective(spec)}" if trial.gain else ""


def _merits(spec: StudySpec, trial: Trial, today: str = "") -> str:
    """What speaks for a start, to follow "it". `today` compares it with the current config."""
    merits = [f"is {gains}"] if (gains := " and ".join(filter(None, [_over_baseline(spec, trial), today]))) else []
    if not trial.gain and spec.objective.metric == SUSTAINED:
        merits.insert(0, f"sustains {number_text(objective_value(spec, trial))} requests a second at the SLO")
    merits += ["meets every constraint"] if (spec.constraints and not doubt_of(trial)) or not merits else []
    return (", and " if today else " and ").join(merits)


def _recommend(spec: StudySpec, trials: list[Trial], winner: Trial) -> Verdict:
    """The verdict for a contender that holds: another config, tuned flags, or both."""
    rounds, current = rounds_of(trials, winner), current_of(trials)
    trial, config, flags = rounds[-1], winner.speculative_config, winner.candidate.engine_args
    name: VerdictName = "enable"
    action = f"Enable {_label(trial)}"
    if config is None:
        name, action = "leave_off", f"{_off(spec)}, and set {shlex.join(flags)}"
    elif current and config == current.speculative_config:
        name, action = "keep", f"Keep {config_label(config)}, and set {shlex.join(flags)}"
    vs_current = _over(spec, trial, current) if current else None
    today = f"{gain_text(vs_current)} {_name(current)}" if current and vs_current else ""
    sentences = [f"{action}: in fresh starts it {_merits(spec, trial, today)}."]
    batching, speculation = (None if config else trial.gain), None
    if config is None:
        sentences.append(_runner_up_text(spec, trials, winner))
    elif tuned := next((each for each in rivals_of(spec, trials, winner) if not each.speculative_config), None):
        batching, speculation = rounds_of(trials, tuned)[-1].gain, _over(spec, trial, tuned)
        if batching and speculation:
            sentences.append(
                f"Without speculation the best flags, {shlex.join(tuned.candidate.engine_args)}, give "
                f"{ratio_text(batching)}; speculation adds {ratio_text(speculation)} to that."
            )
    if unmet := infeasible_baseline(trials, clearly=True):
        sentences.append(f"Without {'this change,' if flags else 'speculation'} {unmet.reason}.")
    summary = " ".join(filter(None, [*sentences, evidence_text(trials, rounds)]))
    remarks = tuple(filter(None, sentences[1:]))
    return Verdict(name, trial.number, summary, False, flags, vs_current, batching, speculation, remarks)


def _keep_or_turn_off(spec: StudySpec, trials: list[Trial], current: Trial) -> Verdict:
    """The verdict when nothing is left to compare but the baseline and a current config that may stay."""
    starts, found = starts_of(trials, current), standing(spec, trials, current)
    last, beaten = starts[-1], _beaten_text(spec, trials, current)
    if found == "no_gain":
        summary = f"{_off(spec)}: in fresh starts {beaten}. {_runner_up_text(spec, trials, None)}"
        return Verdict("leave_off", last.number, summary.rstrip(), gain_vs_current=inverse(last.gain))
    if found == "holds":
        unmet = infeasible_baseline(trials, clearly=True)
        remarks = (f"Without speculation {unmet.reason}.",) if unmet else ()
        sentences = [
            f"Keep {_label(current)}: it {_merits(spec, last)}.",
            _runner_up_text(spec, trials, current),
            *remarks,
            evidence_text(trials, [each for each in starts if each.state == "complete"]),
        ]
        return Verdict("keep", last.number, " ".join(filter(None, sentences)), remarks=remarks)
    if is_unusable(trials[-1]):
        return _unusable(trials, current)
    if found == "unscored":
        doubt = f"nothing beats {_name(current)}, but no scoring has shown its answers to be sound"
    elif not last.feasible or (last.fidelity and last.fidelity.doubt):
        doubt = f"{_name(current)} may be unfit, since {last.reason or doubt_of(last)}"
    else:
        doubt = f"{beaten}, {_noise_text(last) if found == 'open' else 'but that is not confirmed'}"
    return _no_answer(last, f"No answer yet: {doubt}.", f"{_fix(spec, trials, current)}.")


def _runner_up_text(spec: StudySpec, trials: list[Trial], answer: Trial | None) -> str:
    """A sentence on the speculative config that came nearest to the answer, which is None for the baseline."""
    own = answer.speculative_config if answer else None
    others = [
        each for each in trials if each.role in ("search", "tuning") and each.speculative_config not in (None, own)
    ]
    if not (measured := [each for each in ranked(spec, others) if each.gain]):
        return ""
    # What a confirmation found outweighs the search.
    trial = next((rounds[-1] for each in measured if (rounds := rounds_of(trials, each))), measured[0])
    if trial.reason and trial.state != "pruned":
        return f"For {_label(trial)}, {trial.reason}."
    if (gain := _over(spec, trial, answer) if answer else trial.gain) is None:
        return ""
    short = f", short of the {spec.objective.min_gain * 100:g}% gain required"
    ending = short if not meets_min_gain(spec, gain) else ", which could be noise" * ((gain.low or 2) <= 1)
    return f"The best other config, {_label(trial)}, is {gain_text(gain)} that{ending}."


def _reuse_text(trials: list[Trial], verdict: Verdict) -> str | None:
    searched = set(_lines([each for each in trials if each.role != "confirmation"]))
    lines = [] if verdict.trial is None else _lines(rounds_of(trials, trials[verdict.trial]))
    reused = len(lines) - len(set(lines) - searched)
    return (
        f"The trace is short, so the confirmation reused {reused:,} of its {len(lines):,} requests." if reused else None
    )


def _lines(trials: list[Trial]) -> list[int]:
    return [timing.line for trial in trials for load in trial.loads.values() for timing in load.timings]


def _leave_off(spec: StudySpec, measured: list[Trial], rejected: list[Trial]) -> Verdict:
    faster = [trial for trial in measured if not trial.feasible and meets_min_gain(spec, trial.gain)]
    fallen = [trial for trial in measured if trial.role == "confirmation"]
    unsound = [trial for trial in rejected if meets_min_gain(spec, trial.gain)]
    trial = (fallen or faster or unsound or measured or rejected)[0]
    if fallen and trial.reason:
        why = f"{_label(trial)} led the search, but in its confirmation {trial.reason}"
    elif trial.feasible and trial.gain:
        why = (
            f"the best feasible config, {_label(trial)}, is {gain_text(trial.gain)} the baseline "
            f"{in_objective(spec)}, short of the {spec.objective.min_gain * 100:g}% gain required"
        )
    elif (faster or unsound) and trial.gain:
        why = f"{_label(trial)} is {gain_text(trial.gain)} the baseline {in_objective(spec)}, but {trial.reason}"
    else:
        why = f"no config qualifies; for {_label(trial)}, {trial.reason}"
    return Verdict("leave_off", trial.number, f"Leave speculation off: {why}.")


def _nothing_measured(spec: StudySpec, trials: list[Trial], candidates: list[Trial]) -> Verdict:
    if tried := [trial for trial in candidates if trial.state != "interrupted"]:
        finding = (
            f"No answer: {counted(len(tried), 'candidate')} started and none gave a usable measurement. "
            f"For {_label(tried[0])}: {tried[0].reason}."
        )
        log = f"`spectune logs {spec.name} --trial {tried[0].number}`"
        return _no_answer(None, finding, f"Read {log}, mend the cause and run a new study.")
    if found := missed_limit(spec, trials, untried=True):
        return _no_answer(None, f"No answer: {found[0]} The budget ended before any candidate.", found[1])
    return _no_answer(None, "No answer: the budget ended before any candidate.", _RAISE)


def _label(trial: Trial) -> str:
    return f"{'' if trial.speculative_config else 'the '}{candidate_label(trial.candidate)}"


def _name(rival: Trial) -> str:
    return f"the current {_label(rival)}" if rival.role == "current" else _label(rival)


def _off(spec: StudySpec) -> str:
    return "Turn speculation off" if spec.current else "Leave speculation off"
