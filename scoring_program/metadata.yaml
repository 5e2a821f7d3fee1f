command: python3 /app/program/score.py /app/input /app/output
