"""The settings that commands share, by their names. It imports nothing, so that --help is quick."""

LOADING = ("model", "weights", "plugin")
#: The settings that name more models.
OTHERS = ("against", "surrogate")
READING_OUTPUTS = ("mean", "std", "output", "threshold")
READING_SEEDS = (
    *("seeds", "max_seeds", "size", "resize", "crop", "classes", "features", "label", "task"),
    "force",
)
MACHINE = ("device", "threads", "batch_size", "rate")
TEST_SET = (*LOADING, *READING_OUTPUTS, *READING_SEEDS, *MACHINE)
COVERAGE = (*TEST_SET, "coverage", "layers", "profile", "black_box")
REPLAY = (*LOADING, *READING_OUTPUTS, *MACHINE, "against")
MINIMIZE = (*LOADING, *MACHINE, "against", "black_box", "time", "queries")
_PROVING = (*TEST_SET, "corpus", "oracle", "time", "fail_above")
SWEEP = (*_PROVING, "mutator", "against", "black_box", "samples", "queries")
VERIFY = (*_PROVING, "radius", "norm")
VNNLIB = (*LOADING, "mean", "std", "output", "device", "threads")
HARDEN = (*LOADING, *MACHINE, "against", "black_box", "time", "size", "resize", "crop", "label")
