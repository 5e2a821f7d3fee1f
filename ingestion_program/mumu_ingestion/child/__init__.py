"""The code that runs beside a team's inference.py, in the team's own environment.

It needs only Python 3.8's standard library, and touches a runtime only after the predictor has imported it.
"""
