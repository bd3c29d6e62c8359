"""The one judge: which runs count, what they are held to, and the verdict that follows.

findings.py          what can be found, and the verdict that each kind gives
run_checks.py        what one process's run shows by itself
attempts.py          which runs count
node_assessment.py   the rate and the findings of the runs that count
baseline.py          what a node should deliver, and the file that says so
fleet_baseline.py    the fleet's own baseline
against_baseline.py  when a node is too slow, or is not as its baseline says
fleet.py             the verdict on every node
accept_folder.py     the terms and the jobs that a folder of `accept` remembers
comparison.py        machines side by side
"""
