"""The code that runs beside a team's inference.py, in the team's own environment.

It needs Python 3.8 and the standard library alone, and touches torch only after the predictor has imported it.
"""
