"""From settings to a running engine: starting, resuming and stopping a campaign.

To follow a campaign, read `run.py`. It loads the models (`loading`), opens them with the seeds
(`harness`, `seeds`, `preflight`), makes the components and the engine (`build`), and wraps the
engine in a `session`, which the `runner` runs to its end.
"""
