"""Changing a stored campaign, as functions from one `CorpusState` to the next. None runs a model.

A change keeps every finding, and forgets the evidence for a gate that no longer holds. What needs
the components is noted in `ResumeState.outdated`, for `campaign/catch_up.py`.
"""
