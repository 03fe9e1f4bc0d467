"""The oracle for a changed class."""

import fuzzcore

# float32 error grows with the scores, so in very large ones a small lead may be only rounding.
_RELATIVE_ERROR = 1e-5


class Label(fuzzcore.Oracle):
    """Fail a sample that is not given its seed's class. Abstain where the scores hold NaN."""

    claim = "keeps the seed's class"

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        labels, top = trial.labels, trial.scores.amax(1)
        margin = top - trial.scores.gather(1, labels[:, None]).squeeze(1)
        margin -= _RELATIVE_ERROR * top.abs().nan_to_num_()
        return fuzzcore.Verdict(
            failed=trial.predicted != labels, abstained=margin.isnan(), severity=margin
        )
