"""The adapter between gymnax and the rest of espjax.

`env.Env` is what the rest of the package uses. When one is created, `inspection` looks at the
environment, `conventions` finds out how to call its `step`, and `checks` refuses what would train
wrongly. What they find is kept as plain data, which `stepping` and `time_limits` then follow.
`trials` looks for what only shows in play.
"""
