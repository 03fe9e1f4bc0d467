"""The demo's seeds and models. `digits/NOTICE.md` has their origin and licence."""

from importlib.resources import files

DIGITS = files(__name__) / "digits"
DEMO_CAMPAIGN = str(DIGITS / "campaign.toml")
