"""Runs the user's code, records its calls, and replays them.

`record` starts the workload, in whose processes `bootstrap` installs the `recorder`. A `variant`
then loads the code into workers (`program`), where `replay` makes each call again.
"""
