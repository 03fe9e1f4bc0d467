"""The task of a model that gives each input any number of tags."""
