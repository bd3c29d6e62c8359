"""Reading stored runs, and judging them. Nothing here trains, or imports torch.

The work goes in this order:

reading/        finds run folders, and reads each process of a run into one row
statistics/     turns rows into rates, with their noise
explanation.py  says what limited a run
verdicts/       decides which runs count, and whether they pass
documents/      presents an answer in a terminal, or as HTML, CSV or JSON
"""
