"""The task of a model that finds objects, and gives each a box, a class and a score."""
