"""The code that runs beside a team's inference.py, in the team's own environment.

It needs only Python 3.8's standard library, and touches torch only after the predictor has imported it.
"""
