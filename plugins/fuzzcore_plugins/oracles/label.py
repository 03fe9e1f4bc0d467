"""The oracle for a changed class."""

import fuzzcore


class Label(fuzzcore.Oracle):
    """Fail a sample that is not given its seed's class. Abstain where the scores hold NaN."""

    claim = "keeps the seed's class"

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        labels = trial.labels
        margin = trial.scores.amax(1) - trial.scores.gather(1, labels[:, None]).squeeze(1)
        return fuzzcore.Verdict(
            failed=trial.predicted != labels, abstained=margin.isnan(), severity=margin
        )
