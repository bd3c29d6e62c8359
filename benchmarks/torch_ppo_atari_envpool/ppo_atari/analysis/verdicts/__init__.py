"""The one judge: which runs count, what they are held to, and the verdict that follows.

findings.py     findings, and the verdict that each kind gives
checks.py       what one process's run shows by itself
attempts.py     which runs count
assessment.py   the rate and the findings of the runs that count
baseline.py     what a node should deliver, and the file that says so
election.py     the fleet's own baseline
conformity.py   one node against its baseline
fleet.py        the verdict on every node
acceptance.py   the terms and the jobs that a folder of `accept` remembers
comparison.py   machines side by side
"""
