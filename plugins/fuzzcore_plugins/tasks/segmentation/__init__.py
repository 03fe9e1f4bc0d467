"""The task of a model that gives each pixel a class."""
