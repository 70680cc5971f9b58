"""What a study takes over from the earlier one in its `start_from`."""

from dataclasses import dataclass

from tuner.search.confirmation import doubt_of, infeasible_baseline, is_proven, meets_min_gain
from tuner.search.noise import StartNoise, measured_noise
from tuner.search.ranking import ranked
from tuner.search.soundness import evidence_text, lacks_scores
from tuner.search.standing import standing
from tuner.study.names import in_objective
from tuner.study.results import Study, Trial, Verdict, baseline_of
from tuner.study.schema import StudySpec
from tuner.study.space import SpeculativeConfig, drafter_of
from tuner.study.wording import config_label, gain_text


@dataclass(frozen=True)
class CarryOver:
    """An earlier study's best configs, its noise and, if little has changed, its verdict."""

    earlier: Study
    unchanged: bool
    """Whether the set-up, the traffic's mix and the question are the same."""

    @property
    def configs(self) -> list[SpeculativeConfig]:
        """The configs to measure first: the one that the earlier verdict names, then each other drafter's best."""
        earlier = self.earlier
        measured = [each for each in ranked(earlier.spec, earlier.trials) if each.tries_config and each.gain]
        best: dict[str, SpeculativeConfig] = {}
        for trial in [earlier.featured, *(each for each in measured if each.state != "disqualified")]:
            if trial and trial.speculative_config:
                best.setdefault(drafter_of(trial.speculative_config), trial.speculative_config)
        return list(best.values())

    @property
    def noise(self) -> StartNoise:
        return measured_noise(self.earlier.trials)

    def is_recheck(self, trials: list[Trial], trial: Trial) -> bool:
        """Whether this is the first trial after the baseline, and repeats the earlier leader with nothing changed.

        Other requests chose that leader, so this trial needs no confirmation.
        """
        leader = self.earlier.featured
        first = not any(each.role != "baseline" and each.state != "interrupted" for each in trials[: trial.number])
        same = leader is not None and leader.candidate == trial.candidate
        return self.unchanged and self.earlier.answered and first and same

    def verdict(self, spec: StudySpec, trials: list[Trial]) -> Verdict | None:
        """The earlier verdict, if the last trial was a recheck that bears it out."""
        trial, leader, baseline = trials[-1], self.earlier.featured, baseline_of(trials)
        if not (leader and baseline and self.is_recheck(trials, trial) and trial.gain and leader.gain):
            return None
        if trial.state == "disqualified":
            return None
        now, then = trial.gain, leader.gain
        if not (now.low and now.high and now.low <= (then.high or then.ratio) and (then.low or then.ratio) <= now.high):
            return None
        found = f"is {gain_text(now)} the baseline {in_objective(spec)}"
        like = f"much as in {self.earlier.spec.name}"
        remarks = (f"In {self.earlier.spec.name} it was {gain_text(then)} the baseline.",)
        label = config_label(trial.speculative_config)
        if trial.role == "current":
            # Any change away from it needs a confirmation.
            stays = self.earlier.recommended and standing(spec, trials, trial) == "holds"
            summary = f"Keep {label}: it {found}, {like}. {evidence_text(trials, [trial])}"
            return Verdict("keep", trial.number, summary, rechecked=True, remarks=remarks) if stays else None
        wins = trial.feasible and (infeasible_baseline(trials, clearly=True) or is_proven(spec, now))
        if self.earlier.recommended and wins and not doubt_of(trial) and not lacks_scores(trials, trial):
            met = ", and meets every constraint" if spec.constraints else ""
            summary = f"Keep {label}: it {found}, {like}{met}. {evidence_text(trials, [trial])}"
            return Verdict("enable", trial.number, summary, rechecked=True, remarks=remarks)
        if (
            not self.earlier.recommended
            and baseline.feasible
            and (trial.feasible is False or not meets_min_gain(spec, now))
        ):
            why = trial.reason if trial.feasible is False else "that is short of the gain required"
            summary = f"Leave speculation off: {label} {found}, {like}, and {why}."
            return Verdict("leave_off", trial.number, summary, rechecked=True, remarks=remarks)
        return None
