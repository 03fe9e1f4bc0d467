"""`fuzzcore minimize`: moving each finding's example as close to its seed as it will go.

`run` takes the findings in batches and saves the results. `strategies` proposes closer inputs.
`best` runs those, keeps the best that still fail, and confirms them before they are stored.
"""
