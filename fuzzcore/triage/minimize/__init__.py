"""`fuzzcore minimize`: making each finding's example as close or as mild as it will go.

`run` takes the findings in batches and saves the results. `strategies` proposes better inputs.
`best` runs those, keeps the best that still fail, and confirms them before they are stored.
"""
