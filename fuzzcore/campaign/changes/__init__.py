"""The changes to a campaign that need its model or its plugins. `corpus/changes/` does the rest."""
